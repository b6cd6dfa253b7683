#include "bridge/stats/backlog.h"

#include <sys/resource.h>
#include <unistd.h>

#include <utility>

namespace unstick {

uint64_t Backlog::Post(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  changed_.notify_all();
  return ++posted_;
}

void Backlog::Await(uint64_t task, Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [&] { return done_ >= task; });
}

void Backlog::Await() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this, task = posted_] { return done_ >= task; });
}

void Backlog::Work(const std::stop_token& stop) {
  // The verdicts and loads of a step go first.
  const id_t thread = gettid();
  setpriority(PRIO_PROCESS, thread, getpriority(PRIO_PROCESS, thread) + 10);
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [this] { return !tasks_.empty(); })) {
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
    ++done_;
    changed_.notify_all();
  }
}

}  // namespace unstick
