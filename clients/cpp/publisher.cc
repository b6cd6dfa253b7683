#include "clients/cpp/publisher.h"

#include <algorithm>
#include <utility>

#include "base/address.h"
#include "base/text.h"
#include "clients/cpp/due_answer.h"
#include "model/fp8.h"
#include "model/names.h"
#include "model/shard_plan.h"
#include "proto/convert.h"

namespace unstick {
namespace {

using PublishAnswer = v1::PublishResponse;

// Where the plan puts each shard, if it has room for all their elements and
// cuts none in two.
std::optional<std::vector<StreamEntry>> EntriesOfPlan(
    const v1::StreamPlan& plan, const Layout& layout) {
  if (static_cast<size_t>(plan.shard_offsets_size()) != layout.shards.size() ||
      plan.slots() == 0 || plan.chunk_size() == 0) {
    return std::nullopt;
  }
  std::vector<StreamEntry> entries;
  uint64_t end = 0;
  for (const Shard& shard : layout.shards) {
    const uint64_t offset =
        plan.shard_offsets(static_cast<int>(entries.size()));
    const uint64_t count = ElementCount(shard.region);
    const uint64_t size = SizeOf(shard.dtype);
    const bool cuts =
        plan.chunk_size() < plan.size() && plan.chunk_size() % size != 0;
    if (offset < end || offset > plan.size() || offset % size != 0 || cuts ||
        count * size > plan.size() - offset) {
      return std::nullopt;
    }
    entries.push_back({offset, count, size});
    end = entries.back().end();
  }
  return entries;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Publisher>> Publisher::Connect(
    PublisherOptions options) {
  RETURN_IF_ERROR(RunName(options.run).status());
  RETURN_IF_ERROR(CheckSettings(options.settings));
  if (options.launch.empty()) options.launch = Environment("UNSTICK_LAUNCH");
  if (options.launch.empty()) {
    options.launch = Environment("TORCHELASTIC_RUN_ID");
  }
  std::unique_ptr<Publisher> publisher(new Publisher(std::move(options)));
  RETURN_IF_ERROR(publisher->Join());
  return publisher;
}

absl::Status Publisher::Join() {
  session_ = std::make_unique<Session>();
  ASSIGN_OR_RETURN(session_->connection,
                   Connection::OpenNear(options_.connect, gpu_));
  ASSIGN_OR_RETURN(session_->transport,
                   session_->connection->ChooseTransport());
  session_->stream = session_->connection->StartPublish();
  v1::PublishRequest request;
  v1::Join& join = *request.mutable_join();
  join.set_run(options_.run);
  join.set_rank(options_.rank);
  join.set_world_size(options_.world_size);
  join.set_launch(Printable(options_.launch));
  join.set_transport(session_->transport);
  *join.mutable_resume() = epoch_;
  SetSettings(options_.settings, join);
  ASSIGN_OR_RETURN(const v1::PublishResponse response,
                   Ask(request, PublishAnswer::kJoined));
  if (response.has_failure()) return FromProto(response.failure());
  epoch_ = response.joined().epoch();
  return absl::OkStatus();
}

Publisher::Reply Publisher::Ask(const v1::PublishRequest& request,
                                v1::PublishResponse::KindCase due) {
  RETURN_IF_ERROR(session_->stream->Send(request, patience()));
  return ReceiveDue(*session_->stream, patience(),
                    {due, PublishAnswer::kFailure});
}

void Publisher::WarnOfSaturation(const v1::Version& version) {
  if (version.format() != v1::FORMAT_FP8 || version.counts().saturated() == 0 ||
      options_.rank != 0 || !options_.connect.on_warning ||
      std::exchange(warned_of_saturation_, true)) {
    return;
  }
  options_.connect.on_warning(fmt::format(
      "version {} has weights that are too large for their fp8 exponents, and "
      "are clamped: `unstick doctor` says where, and what to do",
      version.number()));
}

absl::StatusOr<v1::Version> Publisher::Publish(
    std::span<const MasterTensor> masters, uint64_t step,
    std::vector<Tie> ties) {
  const auto tensors = CallerTensors::Of(masters, std::move(ties));
  const absl::Status problem =
      tensors.ok() ? gpu::AwaitStreams(tensors->views(), patience())
                   : tensors.status();
  if (!problem.ok()) return PublishOrFail({}, step, problem);
  const auto fill = [&](std::span<const ChunkPart> parts,
                        gpu::PlacedBuffer chunk) {
    std::vector<gpu::PlacedView> views;
    for (const ChunkPart& part : parts)
      views.push_back(tensors->views()[part.entry]);
    return gpu::Gather(views, parts, chunk);
  };
  return PublishOrFail(
      {&tensors->layout(), fill, tensors->card(), tensors->any_on_gpu()}, step,
      problem);
}

absl::StatusOr<v1::Version> Publisher::Publish(const Layout& layout,
                                               const ShardReader& read,
                                               uint64_t step) {
  const auto fill = [&](std::span<const ChunkPart> parts,
                        gpu::PlacedBuffer chunk) {
    for (const ChunkPart& part : parts) {
      RETURN_IF_ERROR(
          read(part.entry, part.elements, &chunk.bytes[part.chunk_offset]));
    }
    return absl::OkStatus();
  };
  const absl::Status problem = CheckLayout(layout);
  return PublishOrFail({problem.ok() ? &layout : nullptr, fill}, step, problem);
}

absl::StatusOr<v1::Version> Publisher::PublishOrFail(const Source& source,
                                                     uint64_t step,
                                                     absl::Status problem) {
  if (session_ != nullptr &&
      session_->connection->ShouldMove(gpu_, source.card.uuid)) {
    session_ = nullptr;
  }
  if (!source.card.uuid.empty()) gpu_ = source.card.uuid;
  Reply reply = Unavailable("not connected");
  if (session_ != nullptr) reply = Attempt(source, step, problem);
  if (absl::IsUnavailable(reply.status()) &&
      (problem.ok() || source.layout == nullptr)) {
    const absl::Status joined = Join();
    reply = joined.ok() ? Attempt(source, step, problem) : joined;
  }
  // A newer launch took our turn. Unless it commits, the step can go ahead.
  if (reply.ok() && problem.ok() &&
      absl::IsUnavailable(FromProto(reply->failure()))) {
    session_->registered.reset();
    reply = Attempt(source, step, problem);
  }
  if (!reply.ok()) {
    session_ = nullptr;
  } else if (reply->has_committed()) {
    options_.settings.afresh = false;
    WarnOfSaturation(reply->committed());
    return reply->committed();
  } else {
    session_->registered.reset();
  }
  RETURN_IF_ERROR(problem);
  return reply.ok() ? FromProto(reply->failure()) : reply.status();
}

Publisher::Reply Publisher::Attempt(const Source& source, uint64_t step,
                                    absl::Status& problem) {
  v1::PublishRequest request;
  v1::Begin& begin = *request.mutable_begin();
  begin.set_step(step);
  begin.set_timeout_seconds(options_.connect.timeout);
  const bool registers =
      source.layout != nullptr && (session_->registered != *source.layout ||
                                   session_->gpu != source.card.uuid);
  if (registers) *begin.mutable_layout() = ToProto(*source.layout);
  if (registers && NeedsExponents(options_.settings)) {
    const auto exponents = ExponentsOfShards(
        *source.layout, [&](size_t shard, FlatRange part, std::byte* to) {
          const ChunkPart whole = {shard, part, 0};
          return source.fill({&whole, 1},
                             {{to, part.count * sizeof(float)}, gpu::kHost});
        });
    problem.Update(exponents.status());
    if (exponents.ok()) {
      begin.mutable_layout()->mutable_exponents()->Assign(exponents->begin(),
                                                          exponents->end());
    }
  }
  begin.set_error(Printable(MessageOf(problem)));
  begin.set_gpu(source.card.uuid);
  ASSIGN_OR_RETURN(v1::PublishResponse response,
                   Ask(request, problem.ok() ? PublishAnswer::kReady
                                             : PublishAnswer::kFailure));
  if (response.has_failure()) return response;

  if (registers) RETURN_IF_ERROR(Adopt(source, response.ready()));
  if (response.ready().has_gpu_ring()) {
    ASSIGN_OR_RETURN(
        const MappedBuffer ring,
        session_->connection->Map(response.ready().gpu_ring(),
                                  /*writable=*/true, source.card.ordinal));
    RETURN_IF_ERROR(SendChunks(source, ring.placed, problem));
  } else {
    RETURN_IF_ERROR(SendChunks(source, session_->ring.placed, problem));
  }
  request.mutable_finish()->set_error(Printable(MessageOf(problem)));
  ASSIGN_OR_RETURN(response,
                   Ask(request, problem.ok() ? PublishAnswer::kCommitted
                                             : PublishAnswer::kFailure));
  if (response.has_committed() && response.committed().step() != step) {
    return Internal("the sidecar committed step {} instead of {}",
                    response.committed().step(), step);
  }
  return response;
}

absl::Status Publisher::Adopt(const Source& source, const v1::Ready& ready) {
  const Layout& layout = *source.layout;
  const v1::StreamPlan& plan = session_->plan = ready.plan();
  std::optional<std::vector<StreamEntry>> entries = EntriesOfPlan(plan, layout);
  if (!entries) return Internal("the sidecar's plan does not fit the shards");
  session_->entries = *std::move(entries);
  session_->ring = {};
  if (plan.has_ring()) {
    ASSIGN_OR_RETURN(
        session_->ring,
        session_->connection->Map(plan.ring(), /*writable=*/true, gpu::kHost));
  }
  if (source.any_on_gpu)
    session_->connection->WarnOfDetour(source.card.uuid, session_->transport);
  session_->gpu = source.card.uuid;
  session_->registered = layout;
  for (const std::string& warning : ready.warnings()) {
    if (options_.connect.on_warning) options_.connect.on_warning(warning);
  }
  return absl::OkStatus();
}

absl::Status Publisher::SendChunks(const Source& source, gpu::PlacedBuffer ring,
                                   absl::Status& problem) {
  const v1::StreamPlan& plan = session_->plan;
  uint64_t sent = 0;
  uint64_t taken = 0;
  const auto await_slot = [&] {
    ++taken;
    return ReceiveDue(*session_->stream, patience(),
                      {PublishAnswer::kChunkTaken})
        .status();
  };
  for (uint64_t offset = 0; offset < plan.size(); offset += plan.chunk_size()) {
    if (sent - taken == plan.slots()) RETURN_IF_ERROR(await_slot());
    const uint64_t size = std::min(plan.chunk_size(), plan.size() - offset);
    v1::PublishRequest request;
    v1::Chunk& chunk = *request.mutable_chunk();
    chunk.set_offset(offset);
    gpu::PlacedBuffer slot = ring;
    if (!ring.bytes.empty()) {
      const uint64_t start = sent % plan.slots() * plan.chunk_size();
      if (start + size > ring.bytes.size()) {
        return Internal("the sidecar's ring is too small for its plan");
      }
      slot.bytes = ring.bytes.subspan(start, size);
    } else {
      chunk.mutable_data()->resize(size);
      slot = {std::as_writable_bytes(std::span(*chunk.mutable_data()))};
    }
    problem = source.fill(PartsOfChunk(session_->entries, offset, size), slot);
    if (!problem.ok()) break;
    RETURN_IF_ERROR(session_->stream->Send(request, patience()));
    ++sent;
  }
  while (taken < sent) RETURN_IF_ERROR(await_slot());
  return absl::OkStatus();
}

}  // namespace unstick
