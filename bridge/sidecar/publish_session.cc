#include "bridge/sidecar/publish_session.h"

#include <algorithm>

#include "base/text.h"
#include "model/names.h"
#include "proto/convert.h"

namespace unstick {
namespace {

absl::Status ErrorFromClient(const std::string& error) {
  if (error.empty()) return absl::OkStatus();
  return Invalid("{}", Printable(error.substr(0, 2000)));
}

}  // namespace

absl::Status PublishSession::Handle(const v1::PublishRequest& request) {
  v1::PublishResponse response;
  if (request.has_join() && member_ == nullptr) {
    RETURN_IF_ERROR(Join(request.join()));
    v1::Epoch& epoch = *response.mutable_joined()->mutable_epoch();
    epoch.set_ledger_id(sidecar_.coordinator.ledger_id());
    epoch.set_number(member_->epoch());
  } else if (request.has_begin() && member_ != nullptr && !step_) {
    RETURN_IF_ERROR(Begin(request.begin(), response));
  } else if (request.has_chunk() && step_) {
    RETURN_IF_ERROR(TakeChunk(request.chunk(), *step_));
    response.mutable_chunk_taken();
  } else if (request.has_finish() && step_) {
    RETURN_IF_ERROR(Finish(request.finish(), std::move(*step_), response));
    step_.reset();
  } else {
    return Invalid("out of order: send Join, then Begin, Chunk and Finish");
  }
  return send_(response);
}

absl::Status PublishSession::Join(const v1::Join& join) {
  RETURN_IF_ERROR(
      CheckClient(join.rank(), join.world_size(), join.transport()));
  ASSIGN_OR_RETURN(run_, RunName(join.run()));
  ASSIGN_OR_RETURN(Settings settings, SettingsOf(join));
  rank_ = join.rank();
  shared_ = join.transport() == v1::TRANSPORT_SHARED;
  const bool resumes =
      join.resume().ledger_id() == sidecar_.coordinator.ledger_id();
  ASSIGN_OR_RETURN(member_, sidecar_.coordinator.Join(
                                {run_, rank_, join.world_size(), join.launch(),
                                 resumes ? join.resume().number() : 0,
                                 std::move(settings)}));
  return absl::OkStatus();
}

absl::Status PublishSession::Register(const v1::Layout& layout) {
  layout_ = nullptr;
  ticket_ = nullptr;
  ring_ = nullptr;
  ASSIGN_OR_RETURN(Layout checked, FromProto(layout));
  stream_ = StreamOf(checked);
  layout_ = std::make_shared<const Layout>(std::move(checked));
  return absl::OkStatus();
}

absl::Status PublishSession::Begin(const v1::Begin& begin,
                                   v1::PublishResponse& response) {
  const double timeout = begin.timeout_seconds();
  RETURN_IF_ERROR(CheckSeconds("the timeout", timeout));
  const Clock::time_point start = Clock::now();
  absl::Status error = ErrorFromClient(begin.error());
  if (error.ok() && begin.has_layout()) error = Register(begin.layout());
  if (error.ok() && layout_ == nullptr) error = Invalid("Begin has no layout");

  absl::StatusOr<Draft> draft =
      member_->Begin({begin.step(), layout_, error}, timeout, cancelled_);
  if (absl::IsCancelled(draft.status())) return draft.status();
  if (!draft.ok()) {
    layout_ = nullptr;
    *response.mutable_failure() = ToProto(draft.status());
    return absl::OkStatus();
  }

  Step step = {*std::move(draft), timeout};
  step.report.tallies.resize(stream_.size());
  step.report.compared = true;  // Until a chunk finds nothing to compare with.
  v1::Ready& ready = *response.mutable_ready();
  // Slow subscribers may use up half of the time that is left.
  error = sidecar_.store.PrepareDraft(
      run_, step.draft.id, After((timeout - SecondsSince(start)) / 2),
      cancelled_);
  if (error.ok() && begin.has_layout()) {
    error = DescribeStream(*ready.mutable_plan());
    for (const std::string& warning : step.draft.plan->warnings) {
      ready.add_warnings(warning);
    }
  }
  if (!error.ok()) {
    layout_ = nullptr;
    step.report.error = error;
    return Finish({}, std::move(step), response);
  }
  step_ = std::move(step);
  return absl::OkStatus();
}

absl::Status PublishSession::DescribeStream(v1::StreamPlan& plan) {
  for (const StreamEntry& entry : stream_) plan.add_shard_offsets(entry.offset);
  plan.set_size(stream_size());
  plan.set_chunk_size(sidecar_.chunk_size);
  plan.set_slots(kRingSlots);
  // Chunks that come in messages wait in gRPC, and need only one slot.
  const uint64_t slots = shared_ ? kRingSlots : 1;
  ASSIGN_OR_RETURN(ring_,
                   sidecar_.device.Allocate(
                       std::min(stream_size(), slots * sidecar_.chunk_size),
                       ClientAccess::kWritable));
  if (!shared_) return absl::OkStatus();
  ASSIGN_OR_RETURN(ticket_, sidecar_.buffers.Offer(ring_->fd()));
  plan.mutable_ring()->set_ticket(*ticket_);
  plan.mutable_ring()->set_size(ring_->size());
  return absl::OkStatus();
}

absl::Status PublishSession::TakeChunk(const v1::Chunk& chunk, Step& step) {
  const uint64_t offset = step.chunks * sidecar_.chunk_size;
  if (offset >= stream_size() || chunk.offset() != offset) {
    return Invalid("a chunk at byte {} is not the next in a stream of {} bytes",
                   chunk.offset(), stream_size());
  }
  const uint64_t size = std::min(sidecar_.chunk_size, stream_size() - offset);
  if (chunk.data().size() != (shared_ ? 0 : size)) {
    return Invalid("the chunk at byte {} carries {} bytes, not {}", offset,
                   chunk.data().size(), shared_ ? 0 : size);
  }
  std::byte* slot = ring_->data();
  if (shared_) slot += step.chunks % kRingSlots * sidecar_.chunk_size;
  ++step.chunks;

  // The rank learns of a failure at Finish, like the others.
  absl::Status& error = step.report.error;
  if (error.ok() && !shared_) {
    error =
        sidecar_.device.Upload(std::as_bytes(std::span(chunk.data())), slot);
  }
  if (error.ok()) error = RunPass(offset, size, slot, step);
  return absl::OkStatus();
}

absl::Status PublishSession::RunPass(uint64_t offset, uint64_t size,
                                     const std::byte* slot, Step& step) {
  ASSIGN_OR_RETURN(const WeightStore::DraftAccess access,
                   sidecar_.store.AccessDraft(run_, step.draft.id));
  const Clock::time_point start = Clock::now();
  const std::byte* previous =
      access.previous ? access.previous->data() : nullptr;
  std::vector<PassJob> jobs;
  std::vector<size_t> shard_of_job;
  for (const ChunkPart& part : PartsOfChunk(stream_, offset, size)) {
    const PlacedShard& placed = step.draft.plan->ranks[rank_][part.entry];
    const bool replica =
        placed.original != ShardId{rank_, static_cast<uint32_t>(part.entry)};
    AddIngestJobs(*access.storage, placed.tensor,
                  layout_->shards[part.entry].region, part.elements,
                  slot + part.chunk_offset,
                  replica ? nullptr : access.draft->data(),
                  replica ? nullptr : previous, jobs);
    shard_of_job.resize(jobs.size(), part.entry);
  }
  ASSIGN_OR_RETURN(const std::vector<Tally> tallies,
                   sidecar_.device.RunPass(
                       jobs, DrawForStep(step.draft.plan->definition->rounding,
                                         step.draft.step)));
  for (size_t i = 0; i < tallies.size(); ++i) {
    step.report.tallies[shard_of_job[i]].Merge(tallies[i]);
  }
  step.report.compared = previous != nullptr;
  step.report.round_seconds += SecondsSince(start);
  return absl::OkStatus();
}

absl::Status PublishSession::Finish(const v1::Finish& finish, Step step,
                                    v1::PublishResponse& response) {
  ticket_ = nullptr;
  step.report.error.Update(ErrorFromClient(finish.error()));
  const uint64_t sent = step.chunks * sidecar_.chunk_size;
  if (sent < stream_size()) {
    step.report.error.Update(
        Invalid("only {} of {} bytes were sent", sent, stream_size()));
  }
  const absl::StatusOr<v1::Version> version =
      member_->Finish(std::move(step.report), step.timeout, cancelled_);
  if (absl::IsCancelled(version.status())) return version.status();
  if (version.ok()) {
    *response.mutable_committed() = *version;
  } else {
    *response.mutable_failure() = ToProto(version.status());
  }
  return absl::OkStatus();
}

}  // namespace unstick
