// The sidecar's side of one Subscribe stream.
#ifndef UNSTICK_BRIDGE_SIDECAR_SUBSCRIBE_SESSION_H_
#define UNSTICK_BRIDGE_SIDECAR_SUBSCRIBE_SESSION_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "bridge/sidecar/sidecar.h"
#include "bridge/sidecar/slices.h"
#include "unstick/v1/weights.pb.h"

namespace unstick {

class SubscribeSession {
 public:
  using Send = std::function<absl::Status(const v1::SubscribeResponse&)>;

  SubscribeSession(const Sidecar& sidecar, Send send, Cancelled cancelled)
      : sidecar_(sidecar),
        send_(std::move(send)),
        cancelled_(std::move(cancelled)) {}
  SubscribeSession(const SubscribeSession&) = delete;
  SubscribeSession& operator=(const SubscribeSession&) = delete;
  ~SubscribeSession();

  // An error ends the stream.
  absl::Status Handle(const v1::SubscribeRequest& request);

 private:
  absl::Status Open(const v1::Open& open);
  absl::Status Load(const v1::Load& load);
  absl::Status TakeLease(const v1::Load& load);
  absl::Status SendOffer();
  absl::Status SendShared();
  absl::Status SendStream();
  absl::Status Acknowledge(const v1::Acknowledge& acknowledge);
  void EndLoad(const absl::Status& outcome);

  const Sidecar& sidecar_;
  const Send send_;
  const Cancelled cancelled_;

  std::string run_;
  uint64_t id_ = 0;  // In the coordinator's list. 0 before Open.
  v1::SubscriberStatus status_;

  bool whole_model_ = false;
  std::shared_ptr<const Layout> layout_;
  std::unique_ptr<Slices> slices_;
  bool pieces_sent_ = false;

  // From Offer to Acknowledge.
  std::unique_ptr<WeightStore::Lease> lease_;
  BufferServer::Ticket ticket_;
  Clock::time_point offered_;
  absl::StatusOr<std::vector<Digest>> expected_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_SUBSCRIBE_SESSION_H_
