#include "bridge/sidecar/subscribe_session.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <functional>

#include "base/text.h"
#include "bridge/coordinator/subscribers.h"
#include "bridge/fault_point.h"
#include "model/names.h"
#include "model/selection.h"
#include "model/work_limits.h"
#include "proto/convert.h"
#include "proto/sync_words.h"

namespace unstick {

// Parts renew their lease at the coordinator only once this share of it has
// passed, and it lasts that much longer there.
constexpr double kRenewalShare = 0.25;

// Leaving other slices out than last time takes a new plan. With many slices,
// that costs about as much as copying this much within a host.
static uint64_t BytesWorthAPlan(uint64_t slices) {
  return slices < 1000 ? 0 : slices * 4096;
}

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
  if (between_parts_ && (!lease_.Check().ok() || !coordinator_lost_.ok()))
    EndParts();
  if (!coordinator_lost_.ok() && sidecar_.membership.State().ok())
    ConnectToCoordinator().IgnoreError();
  if (!between_parts_ && coordinator_lost_.ok() && stored_.IsStale())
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
  if (request.has_heartbeat() && due_ != Due::kOpen) {
    if (request.heartbeat().leaving()) {
      EndParts();
    } else if (due_ == Due::kLoad) {
      Tend();
    }
    Hear(request.heartbeat().leaving());
    return absl::OkStatus();
  }
  const Due due = std::exchange(due_, Due::kLoad);
  absl::Status outcome;
  if (request.has_open() && due == Due::kOpen) return Open(request.open());
  if (request.has_load() && due == Due::kLoad) {
    outcome = Load(request.load());
  } else if (request.has_batch_taken() && due == Due::kBatchTaken) {
    outcome = SendBatches();
  } else if (request.has_acknowledge() && due == Due::kAcknowledge) {
    outcome = Acknowledge(request.acknowledge());
  } else if (request.has_report() && due == Due::kLoad) {
    outcome = TakeReport(request.report());
  } else if (request.has_declare() && due == Due::kLoad) {
    outcome = Declare(request.declare());
  } else {
    return Invalid("out of order: send Open, then Load and Acknowledge");
  }
  return due_ == Due::kLoad ? EndLoad(outcome) : absl::OkStatus();
}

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
  if (!opened.ok()) {
    due_ = Due::kOpen;
    *response.mutable_failure() = ToProto(opened);
  }
  return send_(response);
}

absl::Status SubscribeSession::Select(const v1::Load& load) {
  if (load.selection_case() != v1::Load::SELECTION_NOT_SET) {
    whole_model_ = load.has_whole_model();
    layout_ = nullptr;
    slices_ = nullptr;
  }
  if (load.has_layout()) {
    ASSIGN_OR_RETURN(Layout layout, FromProto(load.layout()));
    layout_ = std::make_shared<const Layout>(std::move(layout));
  }
  if (!whole_model_ && layout_ == nullptr) {
    return Invalid("Load has no selection");
  }
  client_.shared = status_.transport() == v1::TRANSPORT_SHARED;
  client_.location = client_.shared ? sidecar_.device.LocationFor(load.gpu())
                                    : Location::kHost;
  return absl::OkStatus();
}

absl::Status SubscribeSession::Load(const v1::Load& load) {
  const bool continues = Continues(load);
  if (between_parts_ && !continues) {
    EndParts();
    RETURN_IF_ERROR(SendStatus());
  }
  between_parts_ = false;
  part_ = load.part();
  // An engine's parts always name their version.
  status_.set_by_number(load.version() > 0 && !part_);
  status_.clear_report();
  RETURN_IF_ERROR(Select(load));
  RETURN_IF_ERROR(continues ? RenewLease() : TakeLease(load));
  FaultPoint("sidecar.leased");
  RETURN_IF_ERROR(SendOffer(continues));
  std::vector<Digest> base;
  if (load.has_base()) {
    ASSIGN_OR_RETURN(base, FromBytes<Digest>(load.base().digests(),
                                             slices_->count(), "base digests"));
  }
  deltas_.Begin(load.base());
  return Deliver(
      slices_->Begin(*lease_.tensor_digests, load.skip_unchanged(), base,
                     client_.shared ? BytesWorthAPlan(slices_->count()) : 0));
}

bool SubscribeSession::Continues(const v1::Load& load) const {
  const auto fits = [](const std::string& given, const std::string& own) {
    return given.empty() || given == own;
  };
  return between_parts_ && load.part() && !load.has_whole_model() &&
         load.newer_than() == 0 && load.version() == lease_.record.number() &&
         lease_.Check().ok() && coordinator_lost_.ok() &&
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

void SubscribeSession::EndParts() {
  if (!std::exchange(between_parts_, false)) return;
  status_.clear_loading();
  stored_.EndParts();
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

absl::Status SubscribeSession::Declare(const v1::Layout& message) {
  EndParts();
  ASSIGN_OR_RETURN(Layout layout, FromProto(message));
  stored_.Declare(layout.shards.empty()
                      ? nullptr
                      : std::make_shared<const Layout>(std::move(layout)));
  return stored_.IsStale() ? SubscribeAhead() : absl::OkStatus();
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

void SubscribeSession::BeginLoad() {
  stages_.Clear();
  status_.clear_stages();
  status_.set_loading(lease_.record.number());
  status_.clear_held();
  status_.clear_held_step();
  status_.set_verification(v1::VERIFICATION_UNVERIFIED);
  status_.clear_tensors();
  status_.clear_bytes();
  status_.clear_bytes_delivered();
  status_.clear_bytes_fetched();
  status_.clear_bytes_streamed();
}

absl::Status SubscribeSession::SendOffer(bool continues) {
  v1::SubscribeResponse response;
  v1::Offer& offer = *response.mutable_offer();
  *offer.mutable_version() = lease_.record;
  if (lease_.others_hold) offer.set_stall_seconds(lease_.seconds);
  if (slices_ == nullptr || slices_->definition() != lease_.definition.get()) {
    if (whole_model_) {
      layout_ = std::make_shared<const Layout>(
          WholeModel(lease_.definition->manifest));
      *offer.mutable_definition() = ToProto(*lease_.definition);
    }
    ASSIGN_OR_RETURN(Slices slices, Slices::Match(lease_.definition, layout_));
    slices_ = std::make_unique<Slices>(std::move(slices));
    delivery_.ForgetPlan();
    offer.set_reset(true);
  }
  part_ ? stored_.NotePart(*layout_) : stored_.NoteWholeLoad(layout_);
  offered_ = Clock::now();
  delivery_.TakeTransferSeconds();
  version_of_parts_ = 0;
  if (!continues) BeginLoad();
  status_.set_tensors(status_.tensors() + slices_->tensor_count());
  status_.set_bytes(status_.bytes() + slices_->bytes());
  if (!continues) {
    // If the run has changed under a declaration, this load still fits it.
    UpdateStored().IgnoreError();
    RETURN_IF_ERROR(SendStatus());
  }
  return send_(response);
}

absl::Status SubscribeSession::Deliver(const std::vector<bool>& needed) {
  RETURN_IF_ERROR(delivery_.Start(lease_, *slices_, needed, client_, own_,
                                  stored_.share()));
  if (delivery_.is_staged() && status_.slices_staged().empty()) {
    status_.set_slices_staged("they were not declared");
    RETURN_IF_ERROR(SendStatus());  // So that the holders keep the version.
  }
  status_.set_bytes_delivered(status_.bytes_delivered() + delivery_.bytes());
  status_.set_bytes_fetched(status_.bytes_fetched() +
                            delivery_.bytes_fetched());
  return SendBatches();
}

absl::Status SubscribeSession::SendBatches() {
  while (due_ == Due::kLoad) {
    v1::SubscribeResponse response;
    RETURN_IF_ERROR(delivery_.Next(*response.mutable_batch()));
    status_.set_bytes_streamed(status_.bytes_streamed() +
                               response.batch().data().size() +
                               response.batch().delta().size());
    RETURN_IF_ERROR(send_(response));
    delivery_.Overlap();
    if (response.batch().lent()) due_ = Due::kBatchTaken;
    if (response.batch().last()) due_ = Due::kAcknowledge;
    if (due_ == Due::kLoad) RETURN_IF_ERROR(Listen());
  }
  return absl::OkStatus();
}

absl::Status SubscribeSession::Acknowledge(const v1::Acknowledge& acknowledge) {
  const Clock::time_point acknowledged = Clock::now();
  RETURN_IF_ERROR(delivery_.Confirm());
  RETURN_IF_ERROR(CheckSeconds("verify_seconds", acknowledge.verify_seconds()));
  const v1::Verification verification = acknowledge.verification();
  if (verification != v1::VERIFICATION_READ_BACK && slices_->trusted_any()) {
    return Invalid(
        "a load that skips tensors or takes deltas must be verified by "
        "read-back");
  }
  if (verification == v1::VERIFICATION_READ_BACK ||
      verification == v1::VERIFICATION_RECEIVED) {
    ASSIGN_OR_RETURN(
        const auto reported,
        FromBytes<Digest>(acknowledge.digests(), slices_->count(), "digests"));
    const std::vector<bool> wrong = slices_->Mismatches(reported);
    std::vector<std::string> names;
    for (size_t i = 0; i < wrong.size(); ++i) {
      if (wrong[i]) names.push_back(Quoted(slices_->name(i)));
    }
    if (!names.empty()) {
      if (slices_->Resend(wrong)) {
        spdlog::info("run {}: subscriber {}, rank {}: sending {} again, whole",
                     Quoted(lease_.run), Quoted(status_.name()), status_.rank(),
                     JoinSome(names));
        return Deliver(wrong);
      }
      status_.set_wrong_weights(
          fmt::format("the digest of {} differs from version {}",
                      JoinSome(names), lease_.record.number()));
      return WrongBits("{}{}", kWrongWeights, status_.wrong_weights());
    }
    status_.clear_wrong_weights();
    FaultPoint("sidecar.verified");
  } else if (verification != v1::VERIFICATION_UNVERIFIED) {
    return Invalid("Acknowledge must say how the load was verified");
  }
  slices_->MarkHeld();
  if (!client_.shared) {
    deltas_.NoteLoaded(lease_, delivery_.supplies(), delivery_.bytes(),
                       SecondsSince(offered_));
  }
  NoteStages(acknowledge.verify_seconds(), acknowledged);
  status_.set_lag_from(lease_.record.number());
  if (part_) {
    version_of_parts_ = lease_.record.number();
    between_parts_ = true;
    return absl::OkStatus();
  }
  last_whole_ = lease_.record.number();
  status_.set_held(lease_.record.number());
  status_.set_held_step(lease_.record.step());
  status_.set_verification(verification);
  status_.set_load_seconds(SecondsSince(offered_));
  return absl::OkStatus();
}

void SubscribeSession::NoteStages(double verify_seconds,
                                  Clock::time_point acknowledged) {
  const double all = Seconds(acknowledged - offered_).count();
  const double transfer = std::min(delivery_.TakeTransferSeconds(), all);
  const double digests = std::min(verify_seconds, all - transfer);
  stages_.set_transfer(stages_.transfer() + transfer);
  stages_.set_load(stages_.load() + (all - transfer - digests));
  if (verify_seconds > 0) {
    stages_.set_verify(stages_.verify() + digests + SecondsSince(acknowledged));
  }
  *status_.mutable_stages() = stages_;
}

absl::Status SubscribeSession::TakeReport(const v1::LoadReport& report) {
  EndParts();
  // The coordinator keeps it, and shows its error in every status.
  constexpr uint64_t kMaxReportBytes = uint64_t{32} << 20;
  constexpr uint64_t kMaxReportErrorBytes = uint64_t{1} << 20;
  RETURN_IF_ERROR(
      CheckCount(report.ByteSizeLong(), "bytes of a report", kMaxReportBytes));
  RETURN_IF_ERROR(CheckCount(report.error().size(), "bytes of a report's error",
                             kMaxReportErrorBytes));
  // A rank that has reconnected still holds what it loaded before.
  if (report.version() != 0 &&
      report.version() != version_of_parts_.value_or(report.version())) {
    return Refused("version {} is reported, but was not the last one loaded",
                   report.version());
  }
  *status_.mutable_report() = report;
  stages_.Clear();
  if (report.version() != 0) last_whole_ = report.version();
  status_.set_lag_from(last_whole_);
  // A rank may also find that for itself, in what its loader has written.
  // Clients of the first release have no field for it, and start with the
  // words.
  const bool says_so = report.error().starts_with(kWrongWeights);
  if (report.wrong_weights() || says_so) {
    status_.mutable_report()->set_wrong_weights(true);
    status_.set_wrong_weights(Printable(
        report.error().substr(says_so ? sizeof(kWrongWeights) - 1 : 0)));
  }
  status_.set_held(report.version());
  status_.set_held_step(report.step());
  status_.set_tensors(report.read_back() + report.received_size());
  status_.set_verification(report.version() == 0 ? v1::VERIFICATION_UNVERIFIED
                           : report.received().empty()
                               ? v1::VERIFICATION_READ_BACK
                               : v1::VERIFICATION_RECEIVED);
  return absl::OkStatus();
}

absl::Status SubscribeSession::EndLoad(const absl::Status& outcome) {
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
  if (!between_parts_) status_.clear_loading();
  // Without the coordinator the client must open anew, but a load that was
  // verified still counts.
  absl::Status reported = between_parts_ ? absl::OkStatus() : SendStatus();
  if (!reported.ok() && !outcome.ok()) return reported;
  v1::SubscribeResponse response;
  response.mutable_acknowledged();
  if (!outcome.ok()) *response.mutable_failure() = ToProto(outcome);
  return send_(response);
}

}  // namespace unstick
