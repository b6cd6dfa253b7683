// unstick.v1.ClusterService, which a coordinator offers to its members.
#ifndef UNSTICK_BRIDGE_SERVER_CLUSTER_SERVICE_H_
#define UNSTICK_BRIDGE_SERVER_CLUSTER_SERVICE_H_

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "bridge/coordinator/coordinator.h"
#include "bridge/server/call_guard.h"

namespace unstick {

std::unique_ptr<grpc::Service> MakeClusterService(Coordinator& coordinator,
                                                  CallGuard& guard);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SERVER_CLUSTER_SERVICE_H_
