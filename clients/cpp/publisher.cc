#include "clients/cpp/publisher.h"

#include <algorithm>
#include <utility>

#include "base/address.h"
#include "base/text.h"
#include "model/fp8.h"
#include "model/names.h"
#include "model/shard_plan.h"
#include "proto/convert.h"

namespace unstick {

absl::StatusOr<std::unique_ptr<Publisher>> Publisher::Connect(
    PublisherOptions options) {
  RETURN_IF_ERROR(RunName(options.run).status());
  RETURN_IF_ERROR(CheckSettings(options.settings));
  if (options.launch.empty()) options.launch = Environment("UNSTICK_LAUNCH");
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
  ASSIGN_OR_RETURN(const v1::PublishResponse response, Ask(request));
  if (response.has_failure()) return FromProto(response.failure());
  epoch_ = response.joined().epoch();
  return absl::OkStatus();
}

Publisher::Reply Publisher::Ask(const v1::PublishRequest& request) {
  RETURN_IF_ERROR(session_->stream->Send(request, patience()));
  return session_->stream->Receive(patience());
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
  ASSIGN_OR_RETURN(v1::PublishResponse response, Ask(request));
  if (!response.has_ready()) return response;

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
  return Ask(request);
}

absl::Status Publisher::Adopt(const Source& source, const v1::Ready& ready) {
  const Layout& layout = *source.layout;
  const v1::StreamPlan& plan = session_->plan = ready.plan();
  if (static_cast<size_t>(plan.shard_offsets_size()) != layout.shards.size() ||
      plan.slots() == 0 || plan.chunk_size() == 0) {
    return Internal("the sidecar's plan does not fit the shards");
  }
  session_->entries.clear();
  for (const Shard& shard : layout.shards) {
    const auto position = static_cast<int>(session_->entries.size());
    session_->entries.push_back({plan.shard_offsets(position),
                                 ElementCount(shard.region),
                                 SizeOf(shard.dtype)});
  }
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
  for (uint64_t offset = 0; offset < plan.size(); offset += plan.chunk_size()) {
    if (sent - taken == plan.slots()) {
      RETURN_IF_ERROR(session_->stream->Receive(patience()).status());
      ++taken;
    }
    const uint64_t size = std::min(plan.chunk_size(), plan.size() - offset);
    v1::PublishRequest request;
    v1::Chunk& chunk = *request.mutable_chunk();
    chunk.set_offset(offset);
    gpu::PlacedBuffer slot = ring;
    if (session_->transport == v1::TRANSPORT_SHARED) {
      slot.bytes =
          ring.bytes.subspan(sent % plan.slots() * plan.chunk_size(), size);
    } else {
      chunk.mutable_data()->resize(size);
      slot = {std::as_writable_bytes(std::span(*chunk.mutable_data()))};
    }
    problem = source.fill(PartsOfChunk(session_->entries, offset, size), slot);
    if (!problem.ok()) break;
    RETURN_IF_ERROR(session_->stream->Send(request, patience()));
    ++sent;
  }
  for (; taken < sent; ++taken) {
    RETURN_IF_ERROR(session_->stream->Receive(patience()).status());
  }
  return absl::OkStatus();
}

}  // namespace unstick
