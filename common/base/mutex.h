// The one kind of lock, whose use clang checks by Abseil's annotations.
// Abseil's own mutex would be opaque to ThreadSanitizer, as distributions build
// it.
//
// A lock that guards shared state is not held over disk, log or network I/O.
// One that is held that long only gives turns, and is named for what is done in
// them.
#ifndef UNSTICK_BASE_MUTEX_H_
#define UNSTICK_BASE_MUTEX_H_

#include <absl/base/thread_annotations.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <stop_token>
#include <utility>

#include "base/wait.h"

namespace unstick {

class ABSL_LOCKABLE Mutex {
 public:
  [[nodiscard]] bool TryLock() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) {
    if (!mutex_.try_lock()) return false;
    ++ThisThread().held;
    return true;
  }
  void Unlock() ABSL_UNLOCK_FUNCTION() { Release(); }
  // For a process that is about to end.
  void LockForGood() ABSL_ASSERT_EXCLUSIVE_LOCK() { Acquire(); }

  // Lets go while `work` runs, and returns its result.
  template <typename Work>
  auto Unlocked(const Work& work) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) {
    struct Relock {
      ~Relock() { mutex.Acquire(); }
      Mutex& mutex;
    };
    Release();
    const Relock relock = {*this};
    return work();
  }

  // Each lets go until done(), which it asks under the lock and again after
  // each NotifyAll. Those with a deadline return done(). They are not analysed,
  // since clang cannot tell that this is the lock that `done` requires.
  template <typename Done>
  void Await(const Done& done)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    while (!done()) Wait(After(3600));
  }
  template <typename Done>
  bool Await(Clock::time_point deadline, const Done& done)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    while (!done()) {
      if (Clock::now() >= deadline) return false;
      Wait(deadline);
    }
    return true;
  }
  // gRPC's blocking API cannot announce a cancellation, so this one polls.
  template <typename Done>
  bool Await(Clock::time_point deadline, const Cancelled& cancelled,
             const Done& done)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    while (!done()) {
      if (Clock::now() >= deadline || cancelled()) return false;
      Wait(std::min(deadline, After(0.05)));
    }
    return true;
  }

  // Lets go until NotifyAll or the deadline, and perhaps not that long.
  void Wait(Clock::time_point deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) {
    std::unique_lock lock(mutex_, std::adopt_lock);
    changed_.wait_until(lock, deadline);
    lock.release();
  }
  void NotifyAll() { changed_.notify_all(); }

  // Calls `work` now, or else once this thread has let go of its last lock. A
  // thread keeps only the latest such work. It is how the log waits for a
  // write.
  static void OutsideLocks(void (*work)()) {
    if (ThisThread().held == 0) return work();
    ThisThread().put_off = work;
  }

 private:
  friend class MutexLock;

  struct Thread {
    int held;
    void (*put_off)();
  };
  static Thread& ThisThread() {
    thread_local Thread thread = {};
    return thread;
  }

  void Acquire() {
    mutex_.lock();
    ++ThisThread().held;
  }
  void Release() {
    mutex_.unlock();
    Thread& thread = ThisThread();
    if (--thread.held == 0 && thread.put_off != nullptr)
      std::exchange(thread.put_off, nullptr)();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
};

class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex)
      : mutex_(mutex) {
    mutex_.Acquire();
  }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() ABSL_UNLOCK_FUNCTION() { mutex_.Release(); }

 private:
  Mutex& mutex_;
};

// Returns false as soon as a stop is requested.
inline bool SleepUnlessStopped(double seconds, const std::stop_token& stop) {
  Mutex mutex;
  const std::stop_callback wake(stop, [&] {
    const MutexLock lock(mutex);
    mutex.NotifyAll();
  });
  const MutexLock lock(mutex);
  return !mutex.Await(After(seconds), [&] { return stop.stop_requested(); });
}

}  // namespace unstick

#endif  // UNSTICK_BASE_MUTEX_H_
