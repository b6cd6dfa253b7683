// The sidecar's side of one Subscribe stream. session_states.h lists its
// transitions.
#ifndef UNSTICK_BRIDGE_SIDECAR_SUBSCRIBE_SESSION_H_
#define UNSTICK_BRIDGE_SIDECAR_SUBSCRIBE_SESSION_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bridge/sidecar/delivery.h"
#include "bridge/sidecar/inbox.h"
#include "bridge/sidecar/load_timer.h"
#include "bridge/sidecar/session_states.h"
#include "bridge/sidecar/stored_slices.h"
#include "unstick/v1/weights.pb.h"

namespace unstick {

class SubscribeSession {
 public:
  using Send = std::function<absl::Status(const v1::SubscribeResponse&)>;

  SubscribeSession(const Sidecar& sidecar, Inbox& inbox, Send send,
                   Cancelled cancelled);

  // Until the stream ends. The loss of the coordinator is an error.
  absl::Status Run();

 private:
  // The protocol: subscribe_session.cc.
  absl::Status Handle(const v1::SubscribeRequest& request);
  absl::Status Open(const v1::Open& open);
  absl::Status Declare(const v1::Layout& message);
  absl::Status TakeReport(const v1::LoadReport& report);
  absl::Status Answer(const absl::Status& outcome);
  void ForgetParts();
  void Tend();
  void Hear(bool leaving);
  // For work that takes long. Passes heartbeats on, and fails on a goodbye.
  absl::Status Listen();

  // The coordinator and its leases: subscribe_leases.cc.
  absl::StatusOr<v1::ConnectSubscriberResponse> Ask(
      const v1::ConnectSubscriberRequest& request);
  absl::Status ConnectToCoordinator();
  void NameSubscription(v1::ConnectSubscriberRequest& request) const;
  absl::Status SendStatus(double lease_seconds = 0);
  absl::Status TakeLease(const v1::Load& load);
  // Whether the lease of the last part will do for this load.
  bool Continues(const v1::Load& load) const;
  absl::Status RenewLease();
  absl::Status SubscribeAhead();
  absl::Status UpdateStored();

  // One load, from its offer to its digests: subscribe_load.cc.
  absl::Status Load(const v1::Load& load, bool after_part);
  absl::Status Select(const v1::Load& load);
  void BeginLoad();
  absl::Status SendOffer(bool continues);
  absl::Status Deliver(const std::vector<bool>& needed);
  absl::Status SendBatches();
  absl::Status Acknowledge(const v1::Acknowledge& acknowledge);
  void NoteLoaded(const v1::Acknowledge& acknowledge,
                  Clock::time_point acknowledged);

  const Sidecar& sidecar_;
  Inbox& inbox_;
  const Send send_;
  const Cancelled cancelled_;
  const Cancelled listening_;  // The same, but it listens meanwhile.

  StateMachine<SubscribeRules> state_;
  std::unique_ptr<SubscriberDialogue> coordinator_;
  absl::Status coordinator_lost_;
  std::string ledger_;
  std::optional<uint64_t> incarnation_;  // Of the run, at its last lease.
  v1::SubscriberStatus status_;

  bool part_ = false;
  Clock::time_point renewed_;  // At the coordinator.
  // The version of the last part, or 0 if that failed.
  std::optional<uint64_t> version_of_parts_;
  uint64_t last_whole_ = 0;  // The last version that it held in full.

  bool whole_model_ = false;
  std::shared_ptr<const Layout> layout_;
  std::unique_ptr<Slices> slices_;

  Lease lease_;
  std::optional<LocalWeights>
      own_;  // The sidecar's shards of the leased version.
  StoredSlices stored_;
  Delivery::Client client_;
  DeltaSource deltas_;
  Delivery delivery_;
  LoadTimer timer_;
};

absl::Status ServeSubscriber(const Sidecar& sidecar, Inbox::Read read,
                             SubscribeSession::Send send, Cancelled cancelled);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_SUBSCRIBE_SESSION_H_
