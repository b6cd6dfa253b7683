#include "bridge/sidecar/subscribe_session.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "base/text.h"
#include "model/names.h"
#include "model/selection.h"
#include "proto/convert.h"

namespace unstick {

SubscribeSession::~SubscribeSession() {
  if (lease_ != nullptr) EndLoad(Unavailable("it disconnected during a load"));
  if (id_ != 0) sidecar_.coordinator.subscribers().Leave(id_);
}

absl::Status SubscribeSession::Handle(const v1::SubscribeRequest& request) {
  v1::SubscribeResponse response;
  absl::Status outcome;
  if (request.has_open() && id_ == 0) {
    RETURN_IF_ERROR(Open(request.open()));
    response.mutable_opened();
    return send_(response);
  }
  if (request.has_load() && id_ != 0 && lease_ == nullptr) {
    outcome = Load(request.load());
    if (outcome.ok()) return outcome;
  } else if (request.has_acknowledge() && lease_ != nullptr) {
    outcome = Acknowledge(request.acknowledge());
    response.mutable_acknowledged();
  } else {
    return Invalid("out of order: send Open, then Load and Acknowledge");
  }
  EndLoad(outcome);
  if (!outcome.ok()) *response.mutable_failure() = ToProto(outcome);
  return send_(response);
}

absl::Status SubscribeSession::Open(const v1::Open& open) {
  RETURN_IF_ERROR(
      CheckClient(open.rank(), open.world_size(), open.transport()));
  if (!open.name().empty()) {
    RETURN_IF_ERROR(CheckName("subscriber name", open.name()));
  }
  ASSIGN_OR_RETURN(run_, RunName(open.run()));
  status_.set_name(open.name());
  status_.set_rank(open.rank());
  status_.set_world_size(open.world_size());
  status_.set_transport(open.transport());
  status_.set_verification(v1::VERIFICATION_UNVERIFIED);
  id_ = sidecar_.coordinator.subscribers().Add(run_, status_);
  return absl::OkStatus();
}

absl::Status SubscribeSession::Load(const v1::Load& load) {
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
  RETURN_IF_ERROR(TakeLease(load));
  RETURN_IF_ERROR(SendOffer());
  RETURN_IF_ERROR(status_.transport() == v1::TRANSPORT_SHARED ? SendShared()
                                                              : SendStream());
  // Worked out while the subscriber copies, and looked at when it is done.
  const absl::StatusOr<WeightStore::Pin> stored = lease_->Access();
  expected_ = stored.ok() ? slices_->Digests(sidecar_.device, **stored,
                                             lease_->version())
                          : stored.status();
  return absl::OkStatus();
}

absl::Status SubscribeSession::TakeLease(const v1::Load& load) {
  RETURN_IF_ERROR(CheckSeconds("the timeout", load.timeout_seconds()));
  RETURN_IF_ERROR(CheckSeconds("the lease", load.lease_seconds()));
  if (load.version() > 0 && load.newer_than() > 0) {
    return Invalid("give either a version or newer_than, not both");
  }
  const double seconds =
      load.lease_seconds() > 0 ? load.lease_seconds() : sidecar_.lease_seconds;
  // A commit may come between the two calls; then a newer version is there.
  while (lease_ == nullptr) {
    ASSIGN_OR_RETURN(const uint64_t number,
                     sidecar_.coordinator.AwaitVersion(
                         run_, {load.version(), load.newer_than()},
                         load.timeout_seconds(), cancelled_));
    lease_ = sidecar_.store.LeaseVersion(run_, number, seconds);
  }
  return absl::OkStatus();
}

absl::Status SubscribeSession::SendOffer() {
  const StoredVersion& version = lease_->version();
  const Definition& definition = *version.storage->definition;
  v1::SubscribeResponse response;
  v1::Offer& offer = *response.mutable_offer();
  *offer.mutable_version() = version.record;
  if (slices_ == nullptr || slices_->storage() != version.storage.get()) {
    if (whole_model_) {
      layout_ = std::make_shared<const Layout>(WholeModel(definition.manifest));
      *offer.mutable_definition() = ToProto(definition);
    }
    ASSIGN_OR_RETURN(Slices slices, Slices::Match(version.storage, layout_));
    slices_ = std::make_unique<Slices>(std::move(slices));
    pieces_sent_ = false;
    offer.set_reset(true);
  }
  offered_ = Clock::now();
  status_.set_loading(version.record.number());
  status_.clear_held();
  status_.clear_held_step();
  status_.set_verification(v1::VERIFICATION_UNVERIFIED);
  status_.set_tensors(slices_->tensor_count());
  status_.set_bytes(slices_->bytes());
  sidecar_.coordinator.subscribers().Update(id_, status_);
  return send_(response);
}

absl::Status SubscribeSession::SendShared() {
  v1::SubscribeResponse response;
  v1::Batch& batch = *response.mutable_batch();
  {
    ASSIGN_OR_RETURN(const WeightStore::Pin stored, lease_->Access());
    ASSIGN_OR_RETURN(ticket_, sidecar_.buffers.Offer(stored->fd()));
    batch.mutable_buffer()->set_size(stored->size());
  }
  batch.mutable_buffer()->set_id(lease_->buffer_id());
  batch.mutable_buffer()->set_ticket(*ticket_);
  batch.set_same_pieces(pieces_sent_);
  if (!std::exchange(pieces_sent_, true)) slices_->AddSharedPieces(batch);
  batch.set_last(true);
  return send_(response);
}

absl::Status SubscribeSession::SendStream() {
  const uint64_t total = slices_->stream_size();
  uint64_t offset = 0;
  do {
    const uint64_t size = std::min(sidecar_.chunk_size, total - offset);
    v1::SubscribeResponse response;
    {
      // Not pinned while sending, which a stalled subscriber can block.
      ASSIGN_OR_RETURN(const WeightStore::Pin stored, lease_->Access());
      RETURN_IF_ERROR(slices_->FillChunk(sidecar_.device, *stored, offset, size,
                                         *response.mutable_batch()));
    }
    offset += size;
    response.mutable_batch()->set_last(offset == total);
    RETURN_IF_ERROR(send_(response));
  } while (offset < total);
  return absl::OkStatus();
}

absl::Status SubscribeSession::Acknowledge(const v1::Acknowledge& acknowledge) {
  RETURN_IF_ERROR(lease_->Access().status());
  RETURN_IF_ERROR(expected_.status());
  const v1::Version& version = lease_->version().record;
  const v1::Verification verification = acknowledge.verification();
  if (verification == v1::VERIFICATION_READ_BACK ||
      verification == v1::VERIFICATION_RECEIVED) {
    if (acknowledge.digests().size() != slices_->count() * sizeof(Digest)) {
      return Invalid("{} bytes of digests do not fit {}",
                     acknowledge.digests().size(),
                     Counted(slices_->count(), "slice"));
    }
    const std::vector<std::string> wrong =
        slices_->Mismatches(*expected_, acknowledge.digests());
    if (!wrong.empty()) {
      return WrongBits(
          "wrong weights: the digest of {} differs from version {}",
          JoinSome(wrong), version.number());
    }
  } else if (verification != v1::VERIFICATION_UNVERIFIED) {
    return Invalid("Acknowledge must say how the load was verified");
  }
  status_.set_held(version.number());
  status_.set_held_step(version.step());
  status_.set_verification(verification);
  status_.set_load_seconds(SecondsSince(offered_));
  return absl::OkStatus();
}

void SubscribeSession::EndLoad(const absl::Status& outcome) {
  // Waiting in vain for a newer version is no fault of the subscriber's.
  if (lease_ != nullptr || !absl::IsDeadlineExceeded(outcome)) {
    status_.set_error(Printable(MessageOf(outcome)));
  }
  if (lease_ != nullptr && !outcome.ok()) {
    spdlog::warn("run {}: subscriber {}, rank {}: {}", Quoted(run_),
                 Quoted(status_.name()), status_.rank(), status_.error());
  }
  lease_ = nullptr;
  ticket_ = nullptr;
  status_.clear_loading();
  sidecar_.coordinator.subscribers().Update(id_, status_);
}

}  // namespace unstick
