// Runs tasks in order on a thread of its own, and finishes them before it ends.
#ifndef UNSTICK_BRIDGE_STATS_BACKLOG_H_
#define UNSTICK_BRIDGE_STATS_BACKLOG_H_

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "base/wait.h"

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

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::function<void()>> tasks_;
  uint64_t posted_ = 0;
  uint64_t done_ = 0;
  std::jthread thread_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_BACKLOG_H_
