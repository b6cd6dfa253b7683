// A mutex whose use clang checks, by Abseil's annotations. Abseil's own mutex
// would be opaque to ThreadSanitizer, as distributions build it.
#ifndef UNSTICK_BASE_MUTEX_H_
#define UNSTICK_BASE_MUTEX_H_

#include <absl/base/thread_annotations.h>

#include <condition_variable>
#include <mutex>

#include "base/wait.h"

namespace unstick {

class ABSL_LOCKABLE Mutex {
 public:
  // Lets go until NotifyAll or the deadline, and perhaps not that long.
  void Wait(Clock::time_point deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) {
    changed_.wait_until(mutex_, deadline);
  }
  void NotifyAll() { changed_.notify_all(); }

 private:
  friend class MutexLock;
  std::mutex mutex_;
  std::condition_variable_any changed_;
};

class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex)
      : lock_(mutex.mutex_) {}
  ~MutexLock() ABSL_UNLOCK_FUNCTION() = default;

 private:
  const std::lock_guard<std::mutex> lock_;
};

}  // namespace unstick

#endif  // UNSTICK_BASE_MUTEX_H_
