// What every gRPC call goes through: the gate, and the limit on clients.
#ifndef UNSTICK_BRIDGE_SERVER_DOOR_H_
#define UNSTICK_BRIDGE_SERVER_DOOR_H_

#include <grpcpp/security/server_credentials.h>

#include <atomic>
#include <functional>
#include <memory>

#include "bridge/access/gate.h"
#include "bridge/server/grpc_status.h"

namespace unstick {

class Door {
 public:
  using Handler = std::function<absl::Status()>;

  explicit Door(Gate& gate) : gate_(gate) {}

  std::shared_ptr<grpc::ServerCredentials> CredentialsFor(
      const Address& address) const;

  // Runs `handler` if the caller has `right`.
  grpc::Status Call(const grpc::ServerContext* context, Right right,
                    const Handler& handler) const;
  // The same for one that stays long, and so counts as a client. Short calls
  // do not, so that a full server can still be asked who fills it.
  grpc::Status Stay(const grpc::ServerContext* context, Right right,
                    const Handler& handler);

 private:
  Gate& gate_;
  std::atomic<uint64_t> clients_ = 0;
  std::atomic<uint64_t> watchers_ = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SERVER_DOOR_H_
