// What a subscriber's session tells the coordinator, and the leases it takes.
#include <spdlog/spdlog.h>

#include <functional>
#include <utility>

#include "base/text.h"
#include "bridge/coordinator/subscribers.h"
#include "bridge/sidecar/subscribe_session.h"
#include "proto/convert.h"

namespace unstick {

// Parts renew their lease at the coordinator only once this share of it has
// passed, and it lasts that much longer there.
constexpr double kRenewalShare = 0.25;

absl::StatusOr<v1::ConnectSubscriberResponse> SubscribeSession::Ask(
    const v1::ConnectSubscriberRequest& request) {
  RETURN_IF_ERROR(coordinator_lost_);
  // Being cancelled would end the dialogue before a goodbye is passed on.
  absl::StatusOr<v1::ConnectSubscriberResponse> answer = coordinator_->Ask(
      request,
      [&] { return cancelled_() && !inbox_.leaving() && !status_.left(); });
  coordinator_lost_ = answer.status();
  return answer;
}

absl::Status SubscribeSession::ConnectToCoordinator() {
  return sidecar_.membership.Engage(
      [&](MemberConnection& connection) {
        // Under another ledger, the number of what it holds means nothing.
        const std::string ledger = sidecar_.membership.welcome().ledger_id();
        if (std::exchange(ledger_, ledger) != ledger) {
          ForgetHeld(status_);
          incarnation_.reset();
        }
        coordinator_ = connection.ConnectSubscriber();
        coordinator_lost_ = absl::OkStatus();
        return SendStatus();
      },
      cancelled_);
}

void SubscribeSession::NameSubscription(
    v1::ConnectSubscriberRequest& request) const {
  const Subscriptions::Share* share = stored_.share();
  if (share == nullptr || share->HasEnded()) return;
  request.set_subscription(share->number());
  // Of parts that were not declared, the next may be new.
  request.set_copy_suffices(stored_.suffices() &&
                            status_.slices_staged().empty() &&
                            (stored_.is_declared() || !part_));
}

absl::Status SubscribeSession::SendStatus(double lease_seconds) {
  v1::ConnectSubscriberRequest request;
  request.set_member(sidecar_.id);
  request.set_run(lease_.run);
  NameSubscription(request);
  request.set_lease_seconds(lease_seconds);
  if (incarnation_) request.set_incarnation(*incarnation_);
  status_.set_slices_stored(request.subscription() != 0);
  *request.mutable_status() = status_;
  return Ask(request).status();
}

absl::Status SubscribeSession::TakeLease(const v1::Load& load) {
  lease_.seconds =
      load.lease_seconds() != 0 ? load.lease_seconds() : sidecar_.lease_seconds;
  v1::ConnectSubscriberRequest request;
  v1::Load& wanted = *request.mutable_load();
  wanted.set_version(load.version());
  wanted.set_newer_than(load.newer_than());
  *wanted.mutable_identity() = load.identity();
  wanted.set_timeout_seconds(load.timeout_seconds());
  wanted.set_lease_seconds(lease_.seconds *
                           (load.part() ? 1 + kRenewalShare : 1));
  // Other slices than before may not be in the subscription's copies.
  if (stored_.is_declared() ||
      load.selection_case() == v1::Load::SELECTION_NOT_SET)
    NameSubscription(request);
  if (stored_.share() != nullptr) stored_.share()->ForgetFailures();
  ASSIGN_OR_RETURN(v1::ConnectSubscriberResponse answer, Ask(request));
  while (!answer.has_failure() && !answer.has_version()) {  // Not yet.
    if (!status_.waiting()) {
      status_.set_waiting(true);
      RETURN_IF_ERROR(SendStatus());
    }
    RETURN_IF_ERROR(Listen());
    ASSIGN_OR_RETURN(answer, Ask(request));
  }
  status_.set_waiting(false);
  if (answer.has_failure()) return FromProto(answer.failure());
  if (incarnation_.value_or(answer.incarnation()) != answer.incarnation()) {
    ForgetHeld(status_);  // It was of a run that has been deleted.
    last_whole_ = 0;
  }
  incarnation_ = answer.incarnation();
  renewed_ = Clock::now();
  lease_.end = After(lease_.seconds);
  lease_.record = answer.version();
  lease_.draft = answer.draft();
  lease_.others_hold = answer.others_hold();
  lease_.definition_number = answer.definition_number();
  RETURN_IF_ERROR(sidecar_.descriptions.Fill(
      lease_, /*with_files=*/whole_model_,
      std::bind_front(&SubscribeSession::Ask, this)));
  own_.reset();
  if (answer.holds_shards()) {
    ASSIGN_OR_RETURN(
        own_, LocalWeights::Own(sidecar_.store, lease_.run, lease_.draft));
  }
  return absl::OkStatus();
}

bool SubscribeSession::Continues(const v1::Load& load) const {
  const auto fits = [](const std::string& given, const std::string& own) {
    return given.empty() || given == own;
  };
  return load.part() && !load.has_whole_model() && load.newer_than() == 0 &&
         load.version() == lease_.record.number() && lease_.Check().ok() &&
         coordinator_lost_.ok() &&
         fits(load.identity().ledger_id(), lease_.record.ledger_id()) &&
         fits(load.identity().digest(), lease_.record.digest());
}

absl::Status SubscribeSession::RenewLease() {
  lease_.end = After(lease_.seconds);
  if (SecondsSince(renewed_) < kRenewalShare * lease_.seconds)
    return absl::OkStatus();
  renewed_ = Clock::now();
  return SendStatus((1 + kRenewalShare) * lease_.seconds);
}

// The next status ends the lease, which is only for the version's description.
absl::Status SubscribeSession::SubscribeAhead() {
  if (!TakeLease({}).ok())
    return coordinator_lost_;  // There is no version yet.
  return UpdateStored();
}

absl::Status SubscribeSession::UpdateStored() {
  absl::Status status = stored_.Update(lease_, own_);
  status_.set_slices_staged(stored_.refusal());
  if (status.ok()) return status;
  // The call that declared them may have been answered long ago.
  status_.set_error(Printable("its declared slices do not fit the run: " +
                              MessageOf(status)));
  spdlog::warn("run {}: subscriber {}, rank {}: {}", Quoted(lease_.run),
               Quoted(status_.name()), status_.rank(), status_.error());
  return status;
}

}  // namespace unstick
