// Keeps each run's base sample, and the sticking figures of its versions.
#ifndef UNSTICK_BRIDGE_STATS_STICKING_RECORDER_H_
#define UNSTICK_BRIDGE_STATS_STICKING_RECORDER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bridge/stats/records.h"
#include "bridge/stats/tracker.h"

namespace unstick {

class StickingRecorder {
 public:
  StickingRecorder(Records& records, std::optional<uint64_t> sample_every)
      : records_(records), sample_every_(sample_every) {}

  // For one thread. The others are thread-safe. Returns whether the masters
  // became the base for not continuing the run.
  absl::StatusOr<bool> Take(ObservedVersion observed);

  // Fills in the figures of `stats.version()`.
  absl::Status Read(v1::Detail detail, size_t worst, v1::VersionStats& stats);
  // Whether that version became the base for not continuing the run.
  absl::StatusOr<bool> WasUnrelated(const std::string& run, uint64_t version);
  // Newest first.
  absl::StatusOr<std::vector<v1::TotalsRecord>> Latest(const std::string& run,
                                                       uint64_t count);
  // For the thread of Take.
  void Forget(const std::string& run) { runs_.erase(run); }

 private:
  struct RunRecord {
    std::shared_ptr<const Definition> definition;  // As last seen.
    std::unique_ptr<Tracker> tracker;
    bool has_base = false;
    uint64_t last_turn = 0;
  };

  RunRecord& RecordOf(const ObservedVersion& observed);
  absl::StatusOr<bool> LoadBase(const std::string& run, Tracker& tracker);
  absl::StatusOr<bool> AreUnrelated(const v1::Version& version,
                                    const Tracker& tracker,
                                    std::span<const float> masters);

  Records& records_;
  const std::optional<uint64_t> sample_every_;
  std::map<std::string, RunRecord> runs_;
  uint64_t turns_ = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_STICKING_RECORDER_H_
