// Answers StatsService in the coordinator's own process.
#ifndef UNSTICK_BRIDGE_STATS_LOCAL_API_H_
#define UNSTICK_BRIDGE_STATS_LOCAL_API_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "bridge/coordinator/channel.h"
#include "bridge/stats/api.h"
#include "bridge/stats/statistics.h"

namespace unstick {

// As Coordinator::IsOwn.
using IsOwnVersion = std::function<bool(const std::string& run, uint64_t number,
                                        const v1::VersionIdentity& identity)>;

std::unique_ptr<StatsApi> MakeLocalStatsApi(CoordinatorChannel& coordinator,
                                            Statistics& statistics,
                                            IsOwnVersion is_own);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_LOCAL_API_H_
