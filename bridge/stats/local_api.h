// Answers StatsService in the coordinator's own process.
#ifndef UNSTICK_BRIDGE_STATS_LOCAL_API_H_
#define UNSTICK_BRIDGE_STATS_LOCAL_API_H_

#include <memory>

#include "bridge/coordinator/channel.h"
#include "bridge/stats/api.h"
#include "bridge/stats/statistics.h"

namespace unstick {

std::unique_ptr<StatsApi> MakeLocalStatsApi(CoordinatorChannel& coordinator,
                                            Statistics& statistics);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_LOCAL_API_H_
