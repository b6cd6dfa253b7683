#include "bridge/stats/backlog.h"

#include <sys/resource.h>
#include <unistd.h>

#include <utility>

namespace unstick {

uint64_t Backlog::Post(std::function<void()> task) {
  const MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
  mutex_.NotifyAll();
  return ++posted_;
}

void Backlog::Await(uint64_t task, Clock::time_point deadline) {
  const MutexLock lock(mutex_);
  mutex_.Await(deadline, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return done_ >= task;
  });
}

void Backlog::Await() {
  const MutexLock lock(mutex_);
  const uint64_t task = posted_;
  mutex_.Await(
      [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return done_ >= task; });
}

void Backlog::Work(const std::stop_token& stop) {
  // The verdicts and loads of a step go first.
  const id_t thread = gettid();
  setpriority(PRIO_PROCESS, thread, getpriority(PRIO_PROCESS, thread) + 10);
  const std::stop_callback wake(stop, [this] {
    const MutexLock lock(mutex_);
    mutex_.NotifyAll();
  });
  const MutexLock lock(mutex_);
  while (true) {
    mutex_.Await([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return !tasks_.empty() || stop.stop_requested();
    });
    if (tasks_.empty()) return;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    mutex_.Unlocked([&] { std::exchange(task, nullptr)(); });
    ++done_;
    mutex_.NotifyAll();
  }
}

}  // namespace unstick
