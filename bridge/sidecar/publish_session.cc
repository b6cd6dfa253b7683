#include "bridge/sidecar/publish_session.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstring>
#include <functional>

#include "base/text.h"
#include "bridge/fault_point.h"
#include "bridge/sidecar/giving_way.h"
#include "model/limits.h"
#include "model/names.h"
#include "proto/convert.h"

namespace unstick {
namespace {

// Of masters that are read in place, a pass takes this much. Its sample is then
// still in the cache.
constexpr uint64_t kFileWindow = 16 << 20;

absl::Status ErrorFromClient(const std::string& error) {
  if (error.empty()) return absl::OkStatus();
  return Invalid("{}", Printable(error.substr(0, 2000)));
}

}  // namespace

absl::Status PublishSession::Handle(const v1::PublishRequest& request) {
  v1::PublishResponse response;
  if (request.has_join() && state_.Accept(PublishRules::kJoin)) {
    RETURN_IF_ERROR(Join(request.join(), response));
  } else if (request.has_begin() && state_.Accept(PublishRules::kBegin)) {
    RETURN_IF_ERROR(Begin(request.begin(), response));
  } else if (request.has_chunk() && state_.Accept(PublishRules::kChunk)) {
    RETURN_IF_ERROR(TakeChunk(request.chunk(), step_));
    response.mutable_chunk_taken();
  } else if (request.has_finish() && state_.Accept(PublishRules::kFinish)) {
    RETURN_IF_ERROR(
        Finish(request.finish(), std::exchange(step_, {}), response));
  } else {
    return Invalid("out of order: send Join, then Begin, Chunk and Finish");
  }
  return send_(response);
}

absl::Status PublishSession::Join(const v1::Join& join,
                                  v1::PublishResponse& response) {
  RETURN_IF_ERROR(
      CheckClient(join.rank(), join.world_size(), join.transport()));
  ASSIGN_OR_RETURN(run_, RunName(join.run()));
  shared_ = join.transport() == v1::TRANSPORT_SHARED;
  const std::shared_ptr<const void> counted = sidecar_.store.AddPublisher(run_);
  if (join.has_expected() && sidecar_.device.card() != nullptr) {
    MakeRoom(std::min(join.expected().served_bytes(), kMaxModelBytes));
    RETURN_IF_ERROR(sidecar_.CheckRoom(run_, join.expected()));
  }
  v1::ConnectRankRequest request;
  *request.mutable_join() = join;
  request.set_member(sidecar_.id);
  absl::Status status = sidecar_.membership.Engage(
      [&](MemberConnection& member) -> absl::Status {
        std::unique_ptr<RankDialogue> connection = member.ConnectRank();
        ASSIGN_OR_RETURN(const auto answer,
                         connection->Ask(request, cancelled_));
        *response.mutable_joined()->mutable_epoch() = answer.epoch();
        connection_ = std::move(connection);
        counted_ = counted;
        return absl::OkStatus();
      },
      cancelled_);
  state_.Apply(status.ok() ? PublishRules::kGranted : PublishRules::kRefused);
  if (!absl::IsUnavailable(status)) return status;
  *response.mutable_failure() = ToProto(status);
  return absl::OkStatus();
}

void PublishSession::MakeRoom(uint64_t size) {
  for (std::string& warning :
       MakeRoomFor(sidecar_.store, run_, size,
                   std::bind_front(&Membership::Tell, &sidecar_.membership))) {
    warnings_.push_back(std::move(warning));
  }
}

absl::StatusOr<v1::ConnectRankResponse> PublishSession::Ask(
    v1::ConnectRankRequest request, const absl::Status& problem) {
  if (!problem.ok()) *request.mutable_problem() = ToProto(problem);
  ASSIGN_OR_RETURN(v1::ConnectRankResponse answer,
                   connection_->Ask(request, cancelled_));
  sidecar_.store.Apply(answer.retain());
  return answer;
}

absl::Status PublishSession::Register(const v1::Begin& begin) {
  layout_ = nullptr;
  ingest_ = nullptr;
  ring_.Forget();
  file_offsets_.clear();
  file_.reset();
  ASSIGN_OR_RETURN(Layout checked, FromProto(begin.layout()));
  stream_ = StreamOf(checked);
  layout_ = std::make_shared<const Layout>(std::move(checked));
  ring_location_ =
      shared_ ? sidecar_.device.LocationFor(begin.gpu()) : Location::kHost;
  if (shared_ && sidecar_.device.card() == nullptr && stream_size() > 0) {
    file_offsets_.assign(begin.file_offsets().begin(),
                         begin.file_offsets().end());
  }
  return absl::OkStatus();
}

absl::Status PublishSession::Begin(const v1::Begin& begin,
                                   v1::PublishResponse& response) {
  const double timeout = begin.timeout_seconds();
  RETURN_IF_ERROR(CheckSeconds("the timeout", timeout));
  const Clock::time_point start = Clock::now();
  absl::Status error = ErrorFromClient(begin.error());
  if (error.ok() && begin.has_layout()) error = Register(begin);
  if (error.ok() && layout_ == nullptr) error = Invalid("Begin has no layout");

  v1::ConnectRankRequest request;
  *request.mutable_begin() = begin;
  ASSIGN_OR_RETURN(const auto opened, Ask(std::move(request), error));
  if (!opened.has_draft()) {
    state_.Apply(PublishRules::kRefused);
    layout_ = nullptr;
    *response.mutable_failure() = opened.failure();
    return absl::OkStatus();
  }

  Step step = {begin.step(), opened.draft(), timeout};
  step.tallies.resize(stream_.size());
  // Slow subscribers may use up half of the time that is left.
  step.error = Prepare(opened, begin.has_layout(),
                       After((timeout - SecondsSince(start)) / 2), step,
                       *response.mutable_ready());
  if (!step.error.ok()) {
    state_.Apply(PublishRules::kRefused);
    layout_ = nullptr;
    return Finish({}, std::move(step), response);
  }
  state_.Apply(PublishRules::kGranted);
  step_ = std::move(step);
  return absl::OkStatus();
}

absl::Status PublishSession::Prepare(const v1::ConnectRankResponse& opened,
                                     bool registered,
                                     Clock::time_point patience, Step& step,
                                     v1::Ready& ready) {
  if (opened.has_assignment() || ingest_ == nullptr) {
    ASSIGN_OR_RETURN(Ingest ingest, Ingest::Of(opened.assignment(), layout_));
    scales_ = nullptr;
    if (opened.assignment().writes_scales()) {
      ASSIGN_OR_RETURN(scales_,
                       ScaleWriter::Of(*ingest.storage(), sidecar_.device));
    }
    ingest_ = std::make_unique<Ingest>(std::move(ingest));
  }
  MakeRoom(ingest_->storage()->holding.size);
  v1::ConnectMemberRequest news;
  const absl::StatusOr<double> waited = sidecar_.store.PrepareDraft(
      run_, step.draft, ingest_->storage(), patience, cancelled_,
      [&](uint64_t draft) { news.mutable_eviction()->set_draft(draft); });
  if (news.has_eviction()) {
    spdlog::warn("run {}: ending the leases on its oldest version to make room",
                 Quoted(run_));
    news.mutable_eviction()->set_run(run_);
    sidecar_.membership.Tell(std::move(news));
  }
  ASSIGN_OR_RETURN(step.waited_seconds, waited);
  if (scales_ != nullptr) {
    ASSIGN_OR_RETURN(const WeightStore::DraftAccess access,
                     sidecar_.store.AccessDraft(run_, step.draft));
    RETURN_IF_ERROR(
        scales_->Write(sidecar_.device, access.draft->buffer->data()));
  }

  // Chunks that come in messages wait in gRPC, and need only one slot.
  const uint64_t used = shared_ ? slots() : 1;
  if (!in_place()) {
    ASSIGN_OR_RETURN(step.ring,
                     ring_.Get(std::min(stream_size(), used * chunk_size()),
                               ring_location_));
  }
  if (ring_location_ == Location::kGpu) {
    ASSIGN_OR_RETURN(step.ticket,
                     sidecar_.Share(*step.ring, ClientAccess::kWritable,
                                    *ready.mutable_gpu_ring()));
  }
  if (!registered) return absl::OkStatus();

  *ready.mutable_warnings() = opened.assignment().warnings();
  for (const std::string& one : std::exchange(warnings_, {}))
    ready.add_warnings(one);
  v1::StreamPlan& plan = *ready.mutable_plan();
  for (const StreamEntry& entry : stream_) plan.add_shard_offsets(entry.offset);
  plan.set_size(stream_size());
  plan.set_chunk_size(chunk_size());
  plan.set_slots(slots());
  if (in_place()) {
    step.ticket = sidecar_.buffers.Expect();
    plan.set_file_ticket(*step.ticket);
  } else if (shared_ && ring_location_ == Location::kHost) {
    ASSIGN_OR_RETURN(step.ticket,
                     sidecar_.Share(*step.ring, ClientAccess::kWritable,
                                    *plan.mutable_ring()));
  }
  return absl::OkStatus();
}

absl::Status PublishSession::TakeChunk(const v1::Chunk& chunk, Step& step) {
  const uint64_t offset = step.chunks * chunk_size();
  if (offset >= stream_size() || chunk.offset() != offset) {
    return Invalid("a chunk at byte {} is not the next in a stream of {} bytes",
                   chunk.offset(), stream_size());
  }
  const uint64_t size = std::min(chunk_size(), stream_size() - offset);
  if (chunk.data().size() != (shared_ ? 0 : size)) {
    return Invalid("the chunk at byte {} carries {} bytes, not {}", offset,
                   chunk.data().size(), shared_ ? 0 : size);
  }
  if (in_place()) {
    ++step.chunks;
    step.error = ReadFile(step);
    return absl::OkStatus();
  }
  std::byte* slot = step.ring->data();
  if (shared_) {
    slot += step.chunks % slots() * chunk_size();
  } else {
    std::memcpy(step.ring->host_data(), chunk.data().data(), size);
  }
  ++step.chunks;
  // The rank learns of a failure at Finish, like the others.
  if (step.error.ok()) step.error = RunPass(offset, size, slot, step);
  return absl::OkStatus();
}

absl::Status PublishSession::ReadFile(Step& step) {
  if (step.ticket != nullptr) {
    ASSIGN_OR_RETURN(file_,
                     MasterFile::Map(*sidecar_.buffers.Collect(step.ticket),
                                     file_offsets_, stream_));
  }
  if (!file_) return Invalid("the masters' file was not handed over");
  for (uint64_t at = 0; at < stream_size(); at += kFileWindow) {
    RETURN_IF_ERROR(RunPass(at, kFileWindow, /*slot=*/nullptr, step));
  }
  return absl::OkStatus();
}

absl::Status PublishSession::RunPass(uint64_t offset, uint64_t size,
                                     const std::byte* slot, Step& step) {
  ASSIGN_OR_RETURN(const WeightStore::DraftAccess access,
                   sidecar_.store.AccessDraft(run_, step.draft));
  const Clock::time_point start = Clock::now();
  const std::byte* previous =
      access.previous ? access.previous->buffer->data() : nullptr;
  std::vector<PassJob> jobs;
  std::vector<size_t> shard_of_job;
  for (const ChunkPart& part : PartsOfChunk(stream_, offset, size)) {
    const std::byte* source =
        file_ ? file_->ShardAt(part.entry) +
                    part.elements.start * stream_[part.entry].element_size
              : slot + part.chunk_offset;
    ingest_->AddJobs(part.entry, part.elements, source,
                     access.draft->buffer->data(), previous, jobs);
    shard_of_job.resize(jobs.size(), part.entry);
  }
  const Draw draw =
      DrawForStep(ingest_->storage()->definition.rounding, step.number);
  std::vector<Tally> tallies;
  if (file_) {
    ASSIGN_OR_RETURN(tallies, sidecar_.device.RunPass(jobs, draw));
    AddToSample(jobs, shard_of_job, slot, step);
  } else {
    const size_t before = step.sample.size();
    AddToSample(jobs, shard_of_job, slot, step);
    ASSIGN_OR_RETURN(tallies,
                     sidecar_.device.RunPassAndGather(
                         jobs, draw, *step.ring, slot - step.ring->data(),
                         std::span(step.sample).subspan(before)));
  }
  for (size_t i = 0; i < tallies.size(); ++i) {
    step.tallies[shard_of_job[i]].Merge(tallies[i]);
  }
  step.compared = previous != nullptr;
  step.round_seconds += SecondsSince(start);
  return absl::OkStatus();
}

void PublishSession::AddToSample(std::span<const PassJob> jobs,
                                 std::span<const size_t> shard_of_job,
                                 const std::byte* slot, Step& step) const {
  for (size_t i = 0; i < jobs.size(); ++i) {
    const size_t first = step.sample.size();
    ingest_->AddPicks(shard_of_job[i], jobs[i], file_ ? jobs[i].source : slot,
                      step.sample);
    if (!file_) continue;
    for (uint32_t& pick : std::span(step.sample).subspan(first)) {
      pick = Gathered(jobs[i].source, pick);
    }
  }
}

// All but its last part goes ahead of the report.
absl::Status PublishSession::SendSample(
    std::span<const uint32_t> sample, v1::ConnectRankRequest::Report& report) {
  constexpr size_t kPart = 1 << 20;
  for (; sample.size() > kPart; sample = sample.subspan(kPart)) {
    v1::ConnectRankRequest request;
    request.set_sample(sample.data(), sample.first(kPart).size_bytes());
    RETURN_IF_ERROR(Ask(std::move(request), absl::OkStatus()).status());
  }
  report.set_sample(sample.data(), sample.size_bytes());
  return absl::OkStatus();
}

absl::Status PublishSession::Finish(const v1::Finish& finish, Step step,
                                    v1::PublishResponse& response) {
  step.error.Update(ErrorFromClient(finish.error()));
  const uint64_t sent = step.chunks * chunk_size();
  if (sent < stream_size()) {
    step.error.Update(
        Invalid("only {} of {} bytes were sent", sent, stream_size()));
  }
  v1::ConnectRankRequest request;
  v1::ConnectRankRequest::Report& report = *request.mutable_report();
  report.set_tallies(ToBytes(step.tallies));
  if (step.error.ok()) {
    FaultPoint("sidecar.rounded");
    RETURN_IF_ERROR(SendSample(step.sample, report));
  }
  report.set_compared(step.compared);
  report.set_round_seconds(step.round_seconds);
  report.set_waited_seconds(step.waited_seconds);
  report.set_timeout_seconds(step.timeout);
  ASSIGN_OR_RETURN(const auto verdict, Ask(std::move(request), step.error));
  if (verdict.has_committed()) {
    FaultPoint("sidecar.committed");
    *response.mutable_committed() = verdict.committed();
  } else {
    *response.mutable_failure() = verdict.failure();
  }
  return absl::OkStatus();
}

}  // namespace unstick
