// What the bridge and its clients share in speaking of who holds what.
#ifndef UNSTICK_PROTO_SYNC_WORDS_H_
#define UNSTICK_PROTO_SYNC_WORDS_H_

#include <fmt/core.h>
#include <google/protobuf/timestamp.pb.h>

#include <chrono>
#include <cstdint>
#include <string>

namespace unstick {

inline constexpr double kSubscriberHeartbeatSeconds = 1;

// The subscriber of `attach`. When it does not load, the trainer rounds the
// same bits itself, so it is never stale.
inline constexpr char kTrainerSubscriber[] = "trainer";

// Starts an error that says so.
inline constexpr char kWrongWeights[] = "wrong weights: ";

// To the millisecond. Protobuf's own has whole seconds in some releases.
inline google::protobuf::Timestamp TimestampNow() {
  const int64_t milliseconds =
      std::chrono::duration_cast<std::chrono::milliseconds>(
          std::chrono::system_clock::now().time_since_epoch())
          .count();
  google::protobuf::Timestamp now;
  now.set_seconds(milliseconds / 1000);
  now.set_nanos(static_cast<int32_t>(milliseconds % 1000) * 1'000'000);
  return now;
}

inline double SecondsBetween(const google::protobuf::Timestamp& from,
                             const google::protobuf::Timestamp& to) {
  return static_cast<double>(to.seconds() - from.seconds()) +
         1e-9 * (to.nanos() - from.nanos());
}

// "45 s", "12 min", "3.5 h"
inline std::string FormatSeconds(double seconds) {
  if (seconds < 120) return fmt::format("{:.0f} s", seconds);
  if (seconds < 7200) return fmt::format("{:.0f} min", seconds / 60);
  return fmt::format("{:.1f} h", seconds / 3600);
}

}  // namespace unstick

#endif  // UNSTICK_PROTO_SYNC_WORDS_H_
