// What is sampled, and when an alarm is raised.
#ifndef UNSTICK_BRIDGE_STATS_SETTINGS_H_
#define UNSTICK_BRIDGE_STATS_SETTINGS_H_

#include <cstdint>
#include <optional>

namespace unstick {

struct AlarmLimits {
  // A sign in the weights or the probabilities must show in this many versions
  // in a row.
  uint64_t versions = 3;
  double delivered = 0.5;

  uint64_t lag_versions = 4;
  double lag_seconds = 600;
  double silent_seconds = 60;
  double forget_seconds = 3600;  // For a subscriber that has vanished.

  double k1 = 0.1;
  double k3 = 1e-3;
  double multiplicative_error = 1.05;
  double probability_gap = 0.01;
  double effective_sample_size = 0.3;
  double chi_square = 1;
};

struct StatsSettings {
  // Absent: by the model's size. 1 is every weight, and 0 none.
  std::optional<uint64_t> sample_every;
  AlarmLimits limits;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_SETTINGS_H_
