// Asks the sidecars which of a run's versions they could read from disk.
#ifndef UNSTICK_BRIDGE_COORDINATOR_DISK_SURVEY_H_
#define UNSTICK_BRIDGE_COORDINATOR_DISK_SURVEY_H_

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "bridge/coordinator/cluster.h"
#include "bridge/coordinator/ledger.h"

namespace unstick {

// A draft that is being pinned. Its holders are asked for room as well.
struct Pinning {
  uint64_t draft = 0;
  std::vector<v1::Holder> holders = {};
};

struct DiskSurvey {
  // Versions whose files add up, by their headers and sizes.
  std::set<uint64_t> whole;
  std::vector<std::string> silent;  // The quoted names of sidecars.
  absl::Status room;                // For the draft that is being pinned.
};

// It waits for a moment, so the caller must hold no lock.
DiskSurvey SurveyDisks(Cluster& cluster, Ledger& ledger, const RunRecord& run,
                       const Pinning& pinning = {});

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_DISK_SURVEY_H_
