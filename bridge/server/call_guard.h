// What every gRPC call goes through: the gate, and the limit on clients.
#ifndef UNSTICK_BRIDGE_SERVER_CALL_GUARD_H_
#define UNSTICK_BRIDGE_SERVER_CALL_GUARD_H_

#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "base/mutex.h"
#include "bridge/access/gate.h"
#include "bridge/server/grpc_status.h"

namespace unstick {

class CallGuard {
 public:
  using Handler = std::function<absl::Status()>;

  explicit CallGuard(Gate& gate) : gate_(gate) {}

  // Runs `handler` if the caller has `right`.
  grpc::Status Call(const grpc::ServerContext* context, Right right,
                    const Handler& handler) const;
  // The same for one that stays long, and so counts as a client. Short calls
  // do not, so that a full server can still be asked who fills it.
  grpc::Status LongCall(grpc::ServerContext* context, Right right,
                        const Handler& handler);
  // Hangs up on those who stay and would not be let in now. A client that has
  // a new token comes back with it, and the others learn why they cannot.
  void Recheck();
  // Why another client could not stay.
  absl::Status Health() const;

 private:
  // For a caller over TCP.
  struct Pass {
    Address caller;
    std::string authorization;
    Right right;
  };

  static std::optional<Pass> PassOf(const grpc::ServerContext& context,
                                    Right right);
  absl::Status Check(const Pass& pass) const;
  // For that many, and one more.
  absl::Status CheckRoom(uint64_t count, uint64_t connections) const;

  Gate& gate_;
  Mutex mutex_;
  std::map<grpc::ServerContext*, Pass> staying_ ABSL_GUARDED_BY(mutex_);
  std::atomic<uint64_t> clients_ = 0;
  std::atomic<uint64_t> watchers_ = 0;
  // Those of both that cost descriptors: a member's streams share a connection.
  std::atomic<uint64_t> connected_ = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SERVER_CALL_GUARD_H_
