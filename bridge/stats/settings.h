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
  double forget_seconds = 3600;  // For whatever has vanished.

  // These lie above the noise of bf16 arithmetic, whose k3 is 0.001 to 0.004.
  double k1 = 0.1;
  double k3 = 0.01;
  double multiplicative_error = 1.15;
  double probability_gap = 0.05;
  double effective_sample_size = 0.3;
  double chi_square = 1;
  double k3_growth = 4;  // As a multiple of the run's first.
};

struct StatsSettings {
  // Absent: by the model's size. 1 is every weight, and 0 none.
  std::optional<uint64_t> sample_every;
  AlarmLimits limits;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_SETTINGS_H_
