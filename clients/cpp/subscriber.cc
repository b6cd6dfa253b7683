#include "clients/cpp/subscriber.h"

#include <utility>

#include "base/wait.h"
#include "kernels/cpu/parallel.h"
#include "model/names.h"
#include "proto/convert.h"

namespace unstick {
namespace {

// A sidecar has no more for one run, so any others have been freed.
constexpr size_t kMostBuffers = 3;

class TensorSink final : public WeightSink {
 public:
  explicit TensorSink(const HostTensors& tensors) : tensors_(tensors) {}

  absl::Status Start(
      const v1::Version& /*version*/,
      std::shared_ptr<const Definition> /*definition*/) override {
    return absl::OkStatus();
  }

  absl::Status Copy(std::span<const Piece> pieces,
                    std::span<const std::byte> buffer,
                    const Mapping* /*mapping*/) override {
    if (cpu::Scatter(tensors_.views(), pieces, buffer, cpu::DefaultThreads())) {
      return absl::OkStatus();
    }
    return PieceOutOfBounds();
  }

  absl::StatusOr<std::vector<Digest>> Digests() override {
    std::vector<std::vector<Strip>> strips;
    for (const Shard& slice : tensors_.layout().shards) {
      strips.push_back(Strips(slice.shape, slice.region));
    }
    return cpu::DigestViews(tensors_.views(), strips, cpu::DefaultThreads());
  }

 private:
  const HostTensors& tensors_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Subscriber>> Subscriber::Connect(
    SubscriberOptions options) {
  RETURN_IF_ERROR(RunName(options.run).status());
  if (!options.name.empty()) {
    RETURN_IF_ERROR(CheckName("subscriber name", options.name));
  }
  std::unique_ptr<Subscriber> subscriber(new Subscriber(std::move(options)));
  RETURN_IF_ERROR(subscriber->Open());
  return subscriber;
}

absl::Status Subscriber::Open() {
  link_ = std::make_unique<Link>();
  ASSIGN_OR_RETURN(link_->connection, Connection::Open(options_.connect));
  ASSIGN_OR_RETURN(const v1::Transport transport,
                   link_->connection->ChooseTransport());
  link_->stream = link_->connection->StartSubscribe();
  v1::SubscribeRequest request;
  v1::Open& open = *request.mutable_open();
  open.set_run(options_.run);
  open.set_name(options_.name);
  open.set_rank(options_.rank);
  open.set_world_size(options_.world_size);
  open.set_transport(transport);
  RETURN_IF_ERROR(link_->stream->Send(request, patience()));
  return link_->stream->Receive(patience()).status();
}

absl::StatusOr<v1::Version> Subscriber::LoadInto(
    std::span<const TargetTensor> targets, const LoadOptions& options) {
  ASSIGN_OR_RETURN(const HostTensors tensors, HostTensors::Of(targets, {}));
  TensorSink sink(tensors);
  return Load(&tensors.layout(), sink, options);
}

absl::StatusOr<v1::Version> Subscriber::LoadAll(WeightSink& sink,
                                                const LoadOptions& options) {
  return Load(nullptr, sink, options);
}

absl::StatusOr<v1::Version> Subscriber::Load(const Layout* layout,
                                             WeightSink& sink,
                                             const LoadOptions& options) {
  RETURN_IF_ERROR(CheckSeconds("the timeout", options.timeout.value_or(0)));
  v1::Version version;
  Reply reply = Unavailable("not connected");
  if (link_ != nullptr) reply = Attempt(layout, sink, options, version);
  if (absl::IsUnavailable(reply.status())) {
    const absl::Status opened = Open();
    reply = opened.ok() ? Attempt(layout, sink, options, version) : opened;
  }
  if (!reply.ok()) {
    link_ = nullptr;
    return reply.status();
  }
  if (!reply->has_acknowledged()) {
    link_->registered.reset();
    return FromProto(reply->failure());
  }
  held_ = version.number();
  return version;
}

Subscriber::Reply Subscriber::Attempt(const Layout* layout, WeightSink& sink,
                                      const LoadOptions& options,
                                      v1::Version& version) {
  SubscribeStream& stream = *link_->stream;
  const double timeout = options.timeout.value_or(options_.connect.timeout);
  v1::SubscribeRequest request;
  v1::Load& load = *request.mutable_load();
  load.set_version(options.version);
  load.set_newer_than(options.newer_than);
  load.set_timeout_seconds(timeout);
  load.set_lease_seconds(options_.lease);
  if (layout == nullptr) {
    load.mutable_whole_model();
    link_->registered.reset();
  } else if (link_->registered != *layout) {
    *load.mutable_layout() = ToProto(*layout);
    link_->registered = *layout;
  }
  RETURN_IF_ERROR(stream.Send(request, patience()));
  ASSIGN_OR_RETURN(v1::SubscribeResponse response,
                   stream.Receive(timeout + kGraceSeconds));
  if (!response.has_offer()) return response;

  version = response.offer().version();
  if (response.offer().reset()) link_->buffers.clear();
  std::shared_ptr<const Definition> definition;
  if (layout == nullptr) {
    ASSIGN_OR_RETURN(Definition sent, FromProto(response.offer().definition()));
    definition = std::make_shared<const Definition>(std::move(sent));
  }
  held_ = 0;
  RETURN_IF_ERROR(sink.Start(version, std::move(definition)));
  do {
    ASSIGN_OR_RETURN(response, stream.Receive(patience()));
    if (!response.has_batch()) return response;
    RETURN_IF_ERROR(TakeBatch(response.batch(), sink));
  } while (!response.batch().last());

  ASSIGN_OR_RETURN(const std::vector<Digest> digests, sink.Digests());
  request.mutable_acknowledge()->set_verification(v1::VERIFICATION_READ_BACK);
  request.mutable_acknowledge()->set_digests(digests.data(),
                                             digests.size() * sizeof(Digest));
  RETURN_IF_ERROR(stream.Send(request, patience()));
  return stream.Receive(patience());
}

absl::Status Subscriber::TakeBatch(const v1::Batch& batch, WeightSink& sink) {
  if (!batch.same_pieces()) {
    link_->pieces.clear();
    for (const v1::Piece& piece : batch.pieces()) {
      link_->pieces.push_back(FromProto(piece));
    }
  }
  if (!batch.has_buffer()) {
    return sink.Copy(link_->pieces, std::as_bytes(std::span(batch.data())),
                     nullptr);
  }
  std::map<uint64_t, Mapping>& buffers = link_->buffers;
  const uint64_t id = batch.buffer().id();
  if (!buffers.contains(id)) {
    if (buffers.size() == kMostBuffers) buffers.clear();
    ASSIGN_OR_RETURN(buffers[id], link_->connection->Map(batch.buffer(),
                                                         /*writable=*/false));
  }
  return sink.Copy(link_->pieces, buffers[id].bytes(), &buffers[id]);
}

}  // namespace unstick
