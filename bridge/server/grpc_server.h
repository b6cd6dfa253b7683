// The unstick.v1 services, with health and reflection.
#ifndef UNSTICK_BRIDGE_SERVER_GRPC_SERVER_H_
#define UNSTICK_BRIDGE_SERVER_GRPC_SERVER_H_

#include <memory>
#include <vector>

#include "base/address.h"
#include "bridge/access/gate.h"
#include "bridge/coordinator/coordinator.h"
#include "bridge/sidecar/sidecar.h"

namespace unstick {

// What a process has to offer. One of the pointers may be null.
struct Offered {
  const Sidecar* sidecar;
  Coordinator* coordinator;
  CoordinatorChannel& channel;
  Gate& gate;
};

// Serves from Start until it is destroyed.
class GrpcServer {
 public:
  // Fills in the ports that were given as 0.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(
      const Offered& offered, std::vector<Address>& addresses);

  virtual ~GrpcServer() = default;

  // Ends the sessions that the gate's tokens no longer allow.
  virtual void RecheckSessions() = 0;
  // Why clients cannot connect, or commits cannot be stored. It does not wait.
  virtual absl::Status Health() = 0;
  // For gRPC's health service.
  virtual void ShowHealth(bool serving) = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SERVER_GRPC_SERVER_H_
