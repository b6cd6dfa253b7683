// A queue between threads, whose senders never wait.
#ifndef UNSTICK_BASE_MAILBOX_H_
#define UNSTICK_BASE_MAILBOX_H_

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>

#include "base/wait.h"

namespace unstick {

template <typename T>
class Mailbox {
 public:
  // Once it is closed, this drops the item.
  void Push(T item) {
    const std::lock_guard lock(mutex_);
    if (closed_.ok()) items_.push_back(std::move(item));
    changed_.notify_one();
  }

  // Pop gives the first such error, after the items that are left.
  void Close(const absl::Status& reason) {
    const std::lock_guard lock(mutex_);
    closed_.Update(reason);
    changed_.notify_all();
  }

  // Nothing, if the deadline comes first.
  absl::StatusOr<std::optional<T>> Pop(Clock::time_point deadline) {
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, deadline,
                        [&] { return !items_.empty() || !closed_.ok(); });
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
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<T> items_;
  absl::Status closed_;
};

}  // namespace unstick

#endif  // UNSTICK_BASE_MAILBOX_H_
