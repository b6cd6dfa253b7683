// Whether anybody uses a run, and what of it is safe on disk. From that the
// sidecars learn whether it may give way. The coordinator's lock guards it.
#ifndef UNSTICK_BRIDGE_COORDINATOR_USAGE_H_
#define UNSTICK_BRIDGE_COORDINATOR_USAGE_H_

#include <cstdint>
#include <optional>
#include <set>

#include "bridge/coordinator/restorer.h"

namespace unstick {

class Usage {
 public:
  Usage(const RunRecord& run, Holdings& holdings, Restorer& restorer)
      : run_(run), holdings_(holdings), restorer_(restorer) {}

  // Somebody publishes, loads or follows it now.
  void Touch();
  // Call it several times a second.
  void Tend(double idle_after);

  // Whether memory could be freed if more were known to be on disk. If so, the
  // caller must look, and it is not due again for a while.
  bool TakeSurveyDue();
  // `current` was the current version when the survey began.
  void NoteSurvey(uint64_t current, std::set<uint64_t> on_disk);
  // As of the last survey.
  bool IsOnDisk(uint64_t version) const { return on_disk_.contains(version); }

 private:
  const RunRecord& run_;
  Holdings& holdings_;
  Restorer& restorer_;
  std::optional<Clock::time_point> used_;  // Never, since the start.
  std::set<uint64_t> on_disk_;
  uint64_t surveyed_ =
      0;              // The current version, if it has not been used since.
  double pause_ = 0;  // Between surveys.
  Clock::time_point survey_at_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_USAGE_H_
