// One load of a subscriber's session: the offer, the batches and the digests.
#include <spdlog/spdlog.h>

#include <utility>

#include "base/text.h"
#include "bridge/fault_point.h"
#include "bridge/sidecar/load_checks.h"
#include "bridge/sidecar/subscribe_session.h"
#include "model/selection.h"
#include "proto/convert.h"
#include "proto/sync_words.h"

namespace unstick {

// Leaving other slices out than last time takes a new plan. With many slices,
// that costs about as much as copying this much within a host.
static uint64_t BytesWorthAPlan(uint64_t slices) {
  return slices < 1000 ? 0 : slices * 4096;
}

absl::Status SubscribeSession::Load(const v1::Load& load, bool after_part) {
  const bool continues = after_part && Continues(load);
  if (after_part && !continues) {
    ForgetParts();
    RETURN_IF_ERROR(SendStatus());
  }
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

void SubscribeSession::BeginLoad() {
  timer_.Clear();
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
  timer_.NoteOffer(Clock::now());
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
  while (state_ == SubscribeRules::kAnswering) {
    v1::SubscribeResponse response;
    RETURN_IF_ERROR(delivery_.Next(*response.mutable_batch()));
    status_.set_bytes_streamed(status_.bytes_streamed() +
                               response.batch().data().size() +
                               response.batch().delta().size());
    RETURN_IF_ERROR(send_(response));
    delivery_.Overlap();
    if (response.batch().last()) {
      state_.Apply(SubscribeRules::kSendLastBatch);
    } else if (response.batch().lent()) {
      state_.Apply(SubscribeRules::kLendBatch);
    } else {
      RETURN_IF_ERROR(Listen());
    }
  }
  return absl::OkStatus();
}

absl::Status SubscribeSession::Acknowledge(const v1::Acknowledge& acknowledge) {
  const Clock::time_point acknowledged = Clock::now();
  RETURN_IF_ERROR(delivery_.Confirm());
  ASSIGN_OR_RETURN(const std::vector<bool> wrong,
                   WrongSlices(acknowledge, *slices_));
  std::vector<std::string> names;
  for (size_t i = 0; i < wrong.size(); ++i) {
    if (wrong[i]) names.push_back(Quoted(slices_->name(i)));
  }
  if (names.empty()) {
    NoteLoaded(acknowledge, acknowledged);
    return absl::OkStatus();
  }
  if (slices_->Resend(wrong)) {
    spdlog::info("run {}: subscriber {}, rank {}: sending {} again, whole",
                 Quoted(lease_.run), Quoted(status_.name()), status_.rank(),
                 JoinSome(names));
    return Deliver(wrong);
  }
  status_.set_wrong_weights(
      fmt::format("the digest of {} differs from version {}", JoinSome(names),
                  lease_.record.number()));
  return WrongBits("{}{}", kWrongWeights, status_.wrong_weights());
}

void SubscribeSession::NoteLoaded(const v1::Acknowledge& acknowledge,
                                  Clock::time_point acknowledged) {
  if (acknowledge.verification() != v1::VERIFICATION_UNVERIFIED) {
    status_.clear_wrong_weights();
    FaultPoint("sidecar.verified");
  }
  slices_->MarkHeld();
  if (!client_.shared) {
    deltas_.NoteLoaded(lease_, delivery_.supplies(), delivery_.bytes(),
                       SecondsSince(timer_.offered()));
  }
  timer_.NoteAcknowledge(delivery_.TakeTransferSeconds(),
                         acknowledge.verify_seconds(), acknowledged,
                         Clock::now());
  *status_.mutable_stages() = timer_.stages();
  status_.set_lag_from(lease_.record.number());
  if (part_) {
    version_of_parts_ = lease_.record.number();
    state_.Apply(SubscribeRules::kConfirmPart);
    return;
  }
  last_whole_ = lease_.record.number();
  status_.set_held(lease_.record.number());
  status_.set_held_step(lease_.record.step());
  status_.set_verification(acknowledge.verification());
  status_.set_load_seconds(SecondsSince(timer_.offered()));
}

}  // namespace unstick
