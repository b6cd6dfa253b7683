// The coordinator's statistics. They are summed and stored beside the commits,
// and a failure here never refuses one. Thread-safe.
#ifndef UNSTICK_BRIDGE_STATS_STATISTICS_H_
#define UNSTICK_BRIDGE_STATS_STATISTICS_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "base/status.h"
#include "base/wait.h"
#include "bridge/stats/observed_version.h"
#include "bridge/stats/settings.h"
#include "unstick/v1/stats.pb.h"

namespace unstick {

class Statistics {
 public:
  static absl::StatusOr<std::unique_ptr<Statistics>> Open(
      const std::filesystem::path& directory, const std::string& ledger_id,
      const StatsSettings& settings);
  virtual ~Statistics() = default;

  virtual const StatsSettings& settings() const = 0;

  // It does not wait. A run whose sums are far behind goes without.
  virtual void NoteCommit(ObservedVersion observed) = 0;
  // Waits for the run's last version if that may be a base, so that no crash
  // loses it, and otherwise only for the earlier ones.
  virtual void CatchUp(const std::string& run, Clock::time_point deadline) = 0;
  // Keeps the longest time of each stage, and whom the longest wait was for.
  // It does not wait.
  virtual void NoteStages(const std::string& run, uint64_t version,
                          const v1::Stages& stages) = 0;
  virtual absl::StatusOr<v1::ReportMismatchResponse> AddMismatch(
      const v1::Version& current, const v1::ReportMismatchRequest& report) = 0;
  // Neither waits.
  virtual void ForgetRun(const std::string& run) = 0;
  virtual void ForgetBefore(const std::string& run, uint64_t version) = 0;

  // These two see all that has been noted before.
  virtual absl::StatusOr<v1::VersionStats> Read(
      const v1::Version& version, const v1::GetStatsRequest& request) = 0;
  virtual void AddAlarms(const v1::Version& current,
                         v1::GetAlarmsResponse& response) = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_STATISTICS_H_
