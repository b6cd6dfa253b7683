// The pooled mismatch reports of each version. Thread-safe.
#ifndef UNSTICK_BRIDGE_STATS_MISMATCH_RECORDER_H_
#define UNSTICK_BRIDGE_STATS_MISMATCH_RECORDER_H_

#include <cstdint>
#include <string>
#include <vector>

#include "bridge/stats/records.h"
#include "bridge/stats/settings.h"
#include "unstick/v1/stats.pb.h"

namespace unstick {

class MismatchRecorder {
 public:
  explicit MismatchRecorder(Records& records) : records_(records) {}

  // `current` is the run's current version.
  absl::StatusOr<v1::ReportMismatchResponse> Add(
      const std::string& run, uint64_t current,
      const v1::ReportMismatchRequest& report);

  absl::StatusOr<std::vector<v1::Mismatch>> Read(const std::string& run,
                                                 uint64_t version);

  // Versions before `base` are of another training, and raise none.
  absl::Status AddAlarms(const v1::Version& current, uint64_t base,
                         const AlarmLimits& limits,
                         v1::GetAlarmsResponse& response);
  absl::Status ForgetRecent(const std::string& run);

 private:
  Records& records_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_MISMATCH_RECORDER_H_
