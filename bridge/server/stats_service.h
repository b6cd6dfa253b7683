// unstick.v1.StatsService, which every process offers.
#ifndef UNSTICK_BRIDGE_SERVER_STATS_SERVICE_H_
#define UNSTICK_BRIDGE_SERVER_STATS_SERVICE_H_

#include <grpcpp/impl/service_type.h>

#include <memory>

namespace unstick {

class StatsApi;

std::unique_ptr<grpc::Service> MakeStatsService(StatsApi& api,
                                                CallGuard& guard);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SERVER_STATS_SERVICE_H_
