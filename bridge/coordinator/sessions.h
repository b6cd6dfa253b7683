// The coordinator's side of the three streams of ClusterService, apart from
// gRPC. `hang_up` is called if the stream's member is lost.
#ifndef UNSTICK_BRIDGE_COORDINATOR_SESSIONS_H_
#define UNSTICK_BRIDGE_COORDINATOR_SESSIONS_H_

#include <memory>
#include <string>

#include "bridge/coordinator/channel.h"
#include "bridge/coordinator/coordinator.h"

namespace unstick {

class MemberSession {
 public:
  MemberSession(Coordinator& coordinator, bool in_process,
                Cluster::HangUp hang_up)
      : coordinator_(coordinator),
        in_process_(in_process),
        hang_up_(std::move(hang_up)) {}
  MemberSession(const MemberSession&) = delete;
  MemberSession& operator=(const MemberSession&) = delete;
  ~MemberSession() { Close(); }

  // Thread-safe after Hello. An error ends the stream.
  absl::Status Handle(v1::ConnectMemberRequest request);
  Orders& orders() { return *orders_; }
  void Close();

 private:
  Coordinator& coordinator_;
  const bool in_process_;
  const Cluster::HangUp hang_up_;
  const std::shared_ptr<Orders> orders_ = std::make_shared<Orders>();
  Cluster::Tether member_;
};

std::unique_ptr<RankDialogue> MakeRankSession(Coordinator& coordinator,
                                              Cluster::HangUp hang_up);
std::unique_ptr<SubscriberDialogue> MakeSubscriberSession(
    Coordinator& coordinator, Cluster::HangUp hang_up);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_SESSIONS_H_
