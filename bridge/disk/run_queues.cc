#include "bridge/disk/run_queues.h"

#include <utility>

namespace unstick {

RunQueues::RunQueues(int threads) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this] {
      ready_.Drain([this](const std::string& run) {
        Work(run);
        return true;
      });
    });
  }
}

RunQueues::~RunQueues() { ready_.Close(absl::CancelledError()); }

void RunQueues::Post(const std::string& run, std::function<void()> task) {
  const MutexLock lock(mutex_);
  if (!queues_.contains(run)) ready_.Push(run);
  queues_[run].push_back(std::move(task));
}

bool RunQueues::IsIdle(const std::string& run) {
  const MutexLock lock(mutex_);
  return !queues_.contains(run);
}

void RunQueues::Work(const std::string& run) {
  while (true) {
    std::function<void()> task;
    {
      const MutexLock lock(mutex_);
      auto& queue = queues_.at(run);
      if (queue.empty()) {
        queues_.erase(run);
        return;
      }
      task = std::move(queue.front());
      queue.pop_front();
    }
    task();
  }
}

}  // namespace unstick
