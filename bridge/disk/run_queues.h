// Runs each run's tasks in order, and those of different runs at the same time,
// on a few threads. Thread-safe, and only the destructor waits.
#ifndef UNSTICK_BRIDGE_DISK_RUN_QUEUES_H_
#define UNSTICK_BRIDGE_DISK_RUN_QUEUES_H_

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "base/mailbox.h"
#include "base/mutex.h"

namespace unstick {

class RunQueues {
 public:
  explicit RunQueues(int threads);
  // Finishes all tasks.
  ~RunQueues();

  void Post(const std::string& run, std::function<void()> task);
  // Whether none of its tasks waits or runs.
  bool IsIdle(const std::string& run);

 private:
  // Returns once the run has none left.
  void Work(const std::string& run);

  Mutex mutex_;
  // A run is here from its first task until its last has ended.
  std::map<std::string, std::deque<std::function<void()>>> queues_
      ABSL_GUARDED_BY(mutex_);
  Mailbox<std::string> ready_;  // Those that no thread has taken yet.
  std::vector<std::jthread> threads_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_DISK_RUN_QUEUES_H_
