// Waits that end at a deadline, or when the caller has gone away.
#ifndef UNSTICK_BASE_WAIT_H_
#define UNSTICK_BASE_WAIT_H_

#include <algorithm>
#include <chrono>
#include <functional>
#include <string_view>
#include <thread>

#include "base/status.h"

namespace unstick {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline Clock::time_point After(double seconds) {
  return Clock::now() +
         std::chrono::duration_cast<Clock::duration>(Seconds(seconds));
}

inline double SecondsSince(Clock::time_point start) {
  return Seconds(Clock::now() - start).count();
}

// There is no "forever": every wait has a deadline.
inline absl::Status CheckSeconds(std::string_view what, double seconds) {
  constexpr double kLongest = 30 * 24 * 3600;
  if (seconds >= 0 && seconds <= kLongest) return absl::OkStatus();
  return Invalid("{} must be from 0 to {} seconds, not {}", what, kLongest,
                 seconds);
}

// For what cannot announce itself, such as a GPU's event. It spins briefly and
// then sleeps. Returns false at the deadline.
template <typename Done>
bool Poll(Clock::time_point deadline, const Done& done) {
  const Clock::time_point start = Clock::now();
  while (!done()) {
    const Clock::time_point now = Clock::now();
    if (now >= deadline) return false;
    if (now - start < std::chrono::microseconds(200)) continue;
    std::this_thread::sleep_for(std::min<Clock::duration>(
        (now - start) / 64, std::chrono::milliseconds(5)));
  }
  return true;
}

using Cancelled = std::function<bool()>;

}  // namespace unstick

#endif  // UNSTICK_BASE_WAIT_H_
