// A queue between threads, whose senders never wait.
#ifndef UNSTICK_BASE_MAILBOX_H_
#define UNSTICK_BASE_MAILBOX_H_

#include <deque>
#include <optional>
#include <utility>

#include "base/mutex.h"

namespace unstick {

template <typename T>
class Mailbox {
 public:
  // Once it is closed, this drops the item.
  void Push(T item) {
    const MutexLock lock(mutex_);
    if (closed_.ok()) items_.push_back(std::move(item));
    mutex_.NotifyAll();
  }

  // Pop gives the first such error, after the items that are left.
  void Close(const absl::Status& reason) {
    const MutexLock lock(mutex_);
    closed_.Update(reason);
    mutex_.NotifyAll();
  }

  // Nothing, if the deadline comes first.
  absl::StatusOr<std::optional<T>> Pop(Clock::time_point deadline) {
    const MutexLock lock(mutex_);
    mutex_.Await(deadline, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return !items_.empty() || !closed_.ok();
    });
    std::optional<T> item;
    if (items_.empty()) {
      RETURN_IF_ERROR(closed_);
    } else {
      item = std::move(items_.front());
      items_.pop_front();
    }
    return item;
  }

  // Hands each item to `take` until it returns false, or this is closed.
  template <typename Take>
  void Drain(const Take& take) {
    for (auto next = Pop(After(60)); next.ok(); next = Pop(After(60))) {
      std::optional<T>& item = *next;
      if (item && !take(*item)) return;
    }
  }

 private:
  Mutex mutex_;
  std::deque<T> items_ ABSL_GUARDED_BY(mutex_);
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace unstick

#endif  // UNSTICK_BASE_MAILBOX_H_
