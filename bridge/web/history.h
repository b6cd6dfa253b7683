// A run's figures over time, at a cost that does not grow with the run.
#ifndef UNSTICK_BRIDGE_WEB_HISTORY_H_
#define UNSTICK_BRIDGE_WEB_HISTORY_H_

#include <cstdint>
#include <string>

#include "bridge/stats/api.h"

namespace unstick::web {

// Loads and mismatch reports come some time after a commit, and not for every
// version. So what is said of the present rests on this many.
inline constexpr uint64_t kRecentVersions = 16;

// Of the `newest` versions: all recent ones, and before them up to 200 that
// are evenly spaced. They come oldest first, without their histograms.
absl::StatusOr<v1::GetStatsResponse> ReadHistory(StatsApi& stats,
                                                 const std::string& run,
                                                 uint64_t newest);

}  // namespace unstick::web

#endif  // UNSTICK_BRIDGE_WEB_HISTORY_H_
