// The calls of unstick.v1.ControlService, apart from gRPC.
#ifndef UNSTICK_BRIDGE_SERVER_CONTROL_H_
#define UNSTICK_BRIDGE_SERVER_CONTROL_H_

#include <functional>

#include "bridge/sidecar/sidecar.h"
#include "unstick/v1/control.pb.h"

namespace unstick::control {

v1::Sidecar Describe(const Sidecar& sidecar);

absl::Status GetRun(const Sidecar& sidecar, const v1::GetRunRequest& request,
                    v1::GetRunResponse& response);

absl::Status ListVersions(const Sidecar& sidecar,
                          const v1::ListVersionsRequest& request,
                          v1::ListVersionsResponse& response);

// Returns only when the caller has gone, or on an error.
absl::Status WatchVersions(
    const Sidecar& sidecar, const v1::WatchVersionsRequest& request,
    const std::function<absl::Status(const v1::WatchVersionsResponse&)>& send,
    const Cancelled& cancelled);

absl::Status GetStatus(const Sidecar& sidecar,
                       const v1::GetStatusRequest& request,
                       v1::GetStatusResponse& response);

}  // namespace unstick::control

#endif  // UNSTICK_BRIDGE_SERVER_CONTROL_H_
