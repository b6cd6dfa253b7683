#include "bridge/sidecar/subscribe_session.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "base/text.h"
#include "bridge/sidecar/load_checks.h"
#include "model/names.h"
#include "proto/convert.h"

namespace unstick {

absl::Status ServeSubscriber(const Sidecar& sidecar, Inbox::Read read,
                             SubscribeSession::Send send, Cancelled cancelled) {
  Inbox inbox(std::move(read));  // It goes last, since that may wait.
  return SubscribeSession(sidecar, inbox, std::move(send), std::move(cancelled))
      .Run();
}

SubscribeSession::SubscribeSession(const Sidecar& sidecar, Inbox& inbox,
                                   Send send, Cancelled cancelled)
    : sidecar_(sidecar),
      inbox_(inbox),
      send_(std::move(send)),
      cancelled_(std::move(cancelled)),
      listening_([this] { return !Listen().ok() || cancelled_(); }),
      stored_(sidecar),
      deltas_(sidecar),
      delivery_(sidecar, deltas_, listening_) {}

absl::Status SubscribeSession::Run() {
  while (!status_.left()) {
    const std::optional<v1::SubscribeRequest> request = inbox_.Next();
    if (!request) break;
    RETURN_IF_ERROR(Handle(*request));
  }
  return absl::OkStatus();
}

// Between loads. What fails here is tried again at the next heartbeat.
void SubscribeSession::Tend() {
  if (stored_.share() != nullptr && stored_.share()->HasEnded())
    deltas_.ForgetBase();
  if ((!lease_.Check().ok() || !coordinator_lost_.ok()) &&
      state_.Accept(SubscribeRules::kEndParts)) {
    ForgetParts();
  }
  if (!coordinator_lost_.ok() && sidecar_.membership.State().ok())
    ConnectToCoordinator().IgnoreError();
  if (state_ == SubscribeRules::kIdle && coordinator_lost_.ok() &&
      stored_.IsStale())
    SubscribeAhead().IgnoreError();
}

// If the coordinator is lost, the subscriber learns that from its next load.
void SubscribeSession::Hear(bool leaving) {
  status_.set_heartbeats(true);
  status_.set_left(leaving);
  SendStatus().IgnoreError();
}

absl::Status SubscribeSession::Listen() {
  if (!status_.heartbeats()) return absl::OkStatus();
  const bool leaving = inbox_.leaving();
  if (leaving || inbox_.Overhear()) Hear(leaving);
  return leaving ? absl::CancelledError("it disconnected during a load")
                 : absl::OkStatus();
}

absl::Status SubscribeSession::Handle(const v1::SubscribeRequest& request) {
  using enum SubscribeRules::Event;
  const bool after_part = state_ == SubscribeRules::kBetweenParts;
  if (request.has_heartbeat() && state_ != SubscribeRules::kNew) {
    if (request.heartbeat().leaving()) {
      if (state_.Accept(kEndParts)) ForgetParts();
    } else if (state_ == SubscribeRules::kIdle || after_part) {
      Tend();
    }
    Hear(request.heartbeat().leaving());
    return absl::OkStatus();
  }
  if (request.has_open() && state_.Accept(kOpen)) return Open(request.open());
  absl::Status outcome;
  if (request.has_load() && state_.Accept(kLoad)) {
    outcome = Load(request.load(), after_part);
  } else if (request.has_batch_taken() && state_.Accept(kBatchTaken)) {
    outcome = SendBatches();
  } else if (request.has_acknowledge() && state_.Accept(kAcknowledge)) {
    outcome = Acknowledge(request.acknowledge());
  } else if (request.has_report() && state_.Accept(kReport)) {
    if (after_part) ForgetParts();
    outcome = TakeReport(request.report());
  } else if (request.has_declare() && state_.Accept(kDeclare)) {
    if (after_part) ForgetParts();
    outcome = Declare(request.declare());
  } else {
    return Invalid("out of order: send Open, then Load and Acknowledge");
  }
  const bool goes_on = state_ == SubscribeRules::kLending ||
                       state_ == SubscribeRules::kVerifying;
  return goes_on ? absl::OkStatus() : Answer(outcome);
}

absl::Status SubscribeSession::Open(const v1::Open& open) {
  RETURN_IF_ERROR(
      CheckClient(open.rank(), open.world_size(), open.transport()));
  if (!open.name().empty()) {
    RETURN_IF_ERROR(CheckName("subscriber name", open.name()));
  }
  ASSIGN_OR_RETURN(lease_.run, RunName(open.run()));
  status_.set_name(open.name());
  status_.set_rank(open.rank());
  status_.set_world_size(open.world_size());
  status_.set_transport(open.transport());
  status_.set_verification(v1::VERIFICATION_UNVERIFIED);
  const absl::Status opened = ConnectToCoordinator();
  v1::SubscribeResponse response;
  response.mutable_opened();
  state_.Apply(opened.ok() ? SubscribeRules::kGranted
                           : SubscribeRules::kRefused);
  if (!opened.ok()) *response.mutable_failure() = ToProto(opened);
  return send_(response);
}

void SubscribeSession::ForgetParts() {
  status_.clear_loading();
  stored_.EndParts();
}

absl::Status SubscribeSession::Declare(const v1::Layout& message) {
  ASSIGN_OR_RETURN(Layout layout, FromProto(message));
  stored_.Declare(layout.shards.empty()
                      ? nullptr
                      : std::make_shared<const Layout>(std::move(layout)));
  return stored_.IsStale() ? SubscribeAhead() : absl::OkStatus();
}

absl::Status SubscribeSession::TakeReport(const v1::LoadReport& report) {
  RETURN_IF_ERROR(CheckLoadReport(report, version_of_parts_));
  ShowLoadReport(report, status_);
  timer_.Clear();
  if (report.version() != 0) last_whole_ = report.version();
  status_.set_lag_from(last_whole_);
  return absl::OkStatus();
}

absl::Status SubscribeSession::Answer(const absl::Status& outcome) {
  const bool between_parts = state_ == SubscribeRules::kBetweenParts;
  if (!between_parts) state_.Apply(SubscribeRules::kAnswer);
  if (status_.left()) return absl::OkStatus();
  const bool offered = status_.loading() != 0;
  // Waiting in vain for a newer version is no fault of the subscriber's.
  if (offered || !absl::IsDeadlineExceeded(outcome)) {
    status_.set_error(Printable(outcome.ok() ? status_.report().error()
                                             : MessageOf(outcome)));
  }
  if (offered && !outcome.ok()) {
    spdlog::warn("run {}: subscriber {}, rank {}: {}", Quoted(lease_.run),
                 Quoted(status_.name()), status_.rank(), status_.error());
  }
  delivery_.End(outcome.ok());
  status_.clear_waiting();
  if (!between_parts) status_.clear_loading();
  // Without the coordinator the client must open anew, but a load that was
  // verified still counts.
  absl::Status reported = between_parts ? absl::OkStatus() : SendStatus();
  if (!reported.ok() && !outcome.ok()) return reported;
  v1::SubscribeResponse response;
  response.mutable_acknowledged();
  if (!outcome.ok()) *response.mutable_failure() = ToProto(outcome);
  return send_(response);
}

}  // namespace unstick
