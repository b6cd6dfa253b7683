// Runs tasks in order on a thread of its own, and finishes them before it ends.
#ifndef UNSTICK_BRIDGE_STATS_BACKLOG_H_
#define UNSTICK_BRIDGE_STATS_BACKLOG_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <thread>

#include "base/mutex.h"

namespace unstick {

class Backlog {
 public:
  Backlog() : thread_([this](const std::stop_token& stop) { Work(stop); }) {}

  // Returns the task's number.
  uint64_t Post(std::function<void()> task);
  // Waits for the tasks up to that number, or until the deadline.
  void Await(uint64_t task, Clock::time_point deadline);
  // Waits for all that were posted.
  void Await();

 private:
  void Work(const std::stop_token& stop);

  Mutex mutex_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  uint64_t posted_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t done_ ABSL_GUARDED_BY(mutex_) = 0;
  std::jthread thread_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_BACKLOG_H_
