#include "clients/cpp/subscriber.h"

#include <tuple>
#include <utility>

#include "base/text.h"
#include "base/wait.h"
#include "clients/cpp/due_answer.h"
#include "gpu/patch.h"
#include "kernels/delta/delta.h"
#include "model/names.h"
#include "proto/convert.h"

namespace unstick {
namespace {

// A sidecar's own shards, stored slices and staging have three each. Any others
// have been freed.
constexpr size_t kMostBuffers = 9;

using SubscribeAnswer = v1::SubscribeResponse;

std::vector<std::string> TensorNames(const Layout& layout) {
  std::vector<std::string> names;
  names.reserve(layout.shards.size());
  for (const Shard& shard : layout.shards) names.push_back(shard.name);
  for (const Tie& tie : layout.ties) {
    names.insert(names.end(), tie.begin(), tie.end());
  }
  return names;
}

std::string LedgerAndDigest(const v1::Version& version) {
  return version.ledger_id() + "/" + version.digest();
}

v1::SubscribeRequest DeclareRequest(const Layout& layout) {
  v1::SubscribeRequest request;
  *request.mutable_declare() = ToProto(layout);
  return request;
}

absl::StatusOr<std::vector<Digest>> DigestsOf(const CallerTensors& tensors) {
  std::vector<std::vector<Strip>> strips;
  for (const Shard& slice : tensors.layout().shards) {
    strips.push_back(Strips(slice.shape, slice.region));
  }
  return gpu::Digests(tensors.views(), strips);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Subscriber>> Subscriber::Connect(
    SubscriberOptions options) {
  RETURN_IF_ERROR(RunName(options.run).status());
  if (!options.name.empty()) {
    RETURN_IF_ERROR(CheckName("subscriber name", options.name));
  }
  RETURN_IF_ERROR(CheckSeconds("the lease", options.lease));
  std::unique_ptr<Subscriber> subscriber(new Subscriber(std::move(options)));
  RETURN_IF_ERROR(subscriber->Open());
  return subscriber;
}

Subscriber::~Subscriber() {
  // After a fork the session is the parent's, and its thread is not here.
  if (getpid() != owner_) std::ignore = session_.release();
  Leave();
}

void Subscriber::Leave() {
  if (session_ != nullptr && session_->heartbeat)
    session_->heartbeat->SayGoodbye();
  session_ = nullptr;
}

absl::Status Subscriber::Open() {
  session_ = std::make_unique<Session>();
  ASSIGN_OR_RETURN(session_->connection,
                   Connection::OpenNear(options_.connect, gpu_));
  ASSIGN_OR_RETURN(session_->transport,
                   session_->connection->ChooseTransport());
  session_->stream = session_->connection->StartSubscribe();
  v1::SubscribeRequest request;
  v1::Open& open = *request.mutable_open();
  open.set_run(options_.run);
  open.set_name(options_.name);
  open.set_rank(options_.rank);
  open.set_world_size(options_.world_size);
  open.set_transport(session_->transport);
  RETURN_IF_ERROR(session_->stream->Send(request, patience()));
  ASSIGN_OR_RETURN(
      const auto response,
      ReceiveDue(*session_->stream, patience(),
                 {SubscribeAnswer::kOpened, SubscribeAnswer::kFailure}));
  if (response.has_failure()) return FromProto(response.failure());
  session_->heartbeat = std::make_unique<Heartbeat>(*session_->stream);
  if (declared_.shards.empty()) return absl::OkStatus();
  // A refusal means that the run has changed since, which the loads will say.
  return Ask(DeclareRequest(declared_)).status();
}

Subscriber::Reply Subscriber::Ask(const v1::SubscribeRequest& request) {
  RETURN_IF_ERROR(session_->stream->Send(request, patience()));
  return ReceiveDue(
      *session_->stream, patience(),
      {SubscribeAnswer::kAcknowledged, SubscribeAnswer::kFailure});
}

absl::Status Subscriber::Tell(const v1::SubscribeRequest& request) {
  Reply reply = Unavailable("not connected");
  if (session_ != nullptr) reply = Ask(request);
  if (absl::IsUnavailable(reply.status())) {
    const absl::Status opened = Open();
    reply = opened.ok() ? Ask(request) : opened;
  }
  if (!reply.ok()) {
    session_ = nullptr;
    return reply.status();
  }
  return reply->has_failure() ? FromProto(reply->failure()) : absl::OkStatus();
}

absl::Status Subscriber::Declare(Layout layout) {
  declared_ = {};
  RETURN_IF_ERROR(Tell(DeclareRequest(layout)));
  declared_ = std::move(layout);
  return absl::OkStatus();
}

absl::Status Subscriber::Report(v1::LoadReport report) {
  const uint64_t version = report.version();
  report.clear_step();
  report.clear_identity();
  if (version != 0) {
    RETURN_IF_ERROR(CheckParts(report));
    report.set_step(last_loaded_.step());
    *report.mutable_identity() = IdentityOf(last_loaded_);
  }
  report.set_error(Printable(report.error()));
  v1::SubscribeRequest request;
  *request.mutable_report() = std::move(report);
  RETURN_IF_ERROR(Tell(request));
  held_ = version;
  if (version != 0) parts_.clear();
  return absl::OkStatus();
}

absl::Status Subscriber::CheckParts(const v1::LoadReport& report) const {
  if (!ended_with_part_ || report.version() != last_loaded_.number()) {
    return Refused("version {} is reported, but was not the last one loaded",
                   report.version());
  }
  if (parts_.empty()) return absl::OkStatus();  // It has been reported before.
  std::vector<std::string> names = TensorNames(declared_);
  for (const std::string& name : report.received()) {
    if (parts_.contains(name)) names.push_back(name);
  }
  const std::string source = LedgerAndDigest(last_loaded_);
  for (const std::string& name : names) {
    const auto part = parts_.find(name);
    if (part != parts_.end() && part->second == source) continue;
    return Refused(
        "version {} is reported, but tensor {} was not loaded from it: load "
        "all parts from one version",
        report.version(), Quoted(name));
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Version> Subscriber::LoadInto(
    std::span<const TargetTensor> targets, const LoadOptions& options) {
  ASSIGN_OR_RETURN(const CallerTensors tensors, CallerTensors::Of(targets, {}));
  RETURN_IF_ERROR(gpu::AwaitStreams(tensors.views(), patience()));
  const std::string& gpu = tensors.card().uuid;
  if (session_ != nullptr && session_->connection->ShouldMove(gpu_, gpu))
    Leave();
  if (!gpu.empty()) gpu_ = gpu;
  return Load({.tensors = &tensors}, options);
}

absl::StatusOr<v1::Version> Subscriber::LoadAll(WeightSink& sink,
                                                const LoadOptions& options) {
  return Load({.sink = &sink}, options);
}

absl::StatusOr<v1::Version> Subscriber::Load(Target target,
                                             LoadOptions options) {
  RETURN_IF_ERROR(CheckSeconds("the timeout", options.timeout.value_or(0)));
  v1::Version version;
  Reply reply = Unavailable("not connected");
  if (session_ != nullptr) reply = Attempt(target, options, version);
  if (absl::IsUnavailable(reply.status())) {
    const absl::Status opened = Open();
    reply = opened.ok() ? Attempt(target, options, version) : opened;
  }
  // A holder was lost, but another may have the same shards.
  if (reply.ok() && absl::IsUnavailable(FromProto(reply->failure()))) {
    session_->registered.reset();
    options.timeout = 0;
    reply = Attempt(target, options, version);
  }
  if (!reply.ok()) {
    session_ = nullptr;
    return reply.status();
  }
  std::erase_if(session_->buffers,
                [](const auto& one) { return one.second.on_gpu != nullptr; });
  if (!reply->has_acknowledged()) {
    session_->registered.reset();
    return FromProto(reply->failure());
  }
  NoteTensors(target, options, &version);
  return version;
}

void Subscriber::NoteTensors(Target target, const LoadOptions& options,
                             const v1::Version* loaded) {
  if (loaded != nullptr) last_loaded_ = *loaded;
  held_ = loaded != nullptr && !options.part ? loaded->number() : 0;
  ended_with_part_ = loaded != nullptr && options.part;
  if (!options.part) return;
  const std::string source = loaded != nullptr ? LedgerAndDigest(*loaded) : "";
  if (target.tensors != nullptr) {
    for (const std::string& name : TensorNames(target.tensors->layout())) {
      parts_[name] = source;
    }
  } else {  // A sink takes every tensor.
    for (const std::string& name : TensorNames(declared_)) parts_[name];
    for (auto& part : parts_) part.second = source;
  }
}

absl::StatusOr<v1::Load> Subscriber::LoadMessage(Target target,
                                                 const LoadOptions& options) {
  v1::Load load;
  load.set_version(options.version);
  load.set_newer_than(options.newer_than);
  if (options.identity) {
    *load.mutable_identity() = *options.identity;
  } else if (options.version == 0 && options.newer_than > 0 &&
             options.newer_than == last_loaded_.number()) {
    *load.mutable_identity() = IdentityOf(last_loaded_);
  }
  load.set_timeout_seconds(options.timeout.value_or(options_.connect.timeout));
  load.set_lease_seconds(options_.lease);
  load.set_part(options.part);
  if (target.tensors == nullptr) {
    load.mutable_whole_model();
    session_->registered.reset();
    return load;
  }
  load.set_gpu(target.tensors->card().uuid);
  load.set_skip_unchanged(!options.part || options.kept);
  if (session_->registered != target.tensors->layout()) {
    session_->registered = target.tensors->layout();
    *load.mutable_layout() = ToProto(*session_->registered);
    if (target.tensors->any_on_gpu()) {
      session_->connection->WarnOfDetour(load.gpu(), session_->transport);
    }
  } else if (session_->transport == v1::TRANSPORT_STREAM &&
             load.skip_unchanged() && options_.deltas != Deltas::kNever) {
    ASSIGN_OR_RETURN(const std::vector<Digest> held,
                     DigestsOf(*target.tensors));
    load.mutable_base()->set_format(delta::kFormat);
    load.mutable_base()->set_digests(ToBytes(held));
    load.mutable_base()->set_always(options_.deltas == Deltas::kAlways);
  }
  return load;
}

Subscriber::Reply Subscriber::Attempt(Target target, const LoadOptions& options,
                                      v1::Version& version) {
  SubscribeStream& stream = *session_->stream;
  v1::SubscribeRequest request;
  ASSIGN_OR_RETURN(*request.mutable_load(), LoadMessage(target, options));
  RETURN_IF_ERROR(stream.Send(request, patience()));
  ASSIGN_OR_RETURN(
      v1::SubscribeResponse response,
      ReceiveDue(stream, request.load().timeout_seconds() + kGraceSeconds,
                 {SubscribeAnswer::kOffer, SubscribeAnswer::kFailure}));
  if (response.has_failure()) return response;

  version = response.offer().version();
  if (options.version != 0 && version.number() != options.version) {
    return Internal("the sidecar offered version {} instead of {}",
                    version.number(), options.version);
  }
  const double stall = response.offer().stall_seconds();
  if (response.offer().reset()) session_->buffers.clear();
  NoteTensors(target, options, /*loaded=*/nullptr);
  if (target.sink != nullptr) {
    ASSIGN_OR_RETURN(Definition sent, FromProto(response.offer().definition()));
    RETURN_IF_ERROR(target.sink->Start(
        version, std::make_shared<const Definition>(std::move(sent))));
  }
  request.mutable_batch_taken();
  for (bool digests_sent = false;; digests_sent = response.batch().last()) {
    // Digests that differ may be answered with those slices again.
    const auto success =
        digests_sent ? SubscribeAnswer::kAcknowledged : SubscribeAnswer::kBatch;
    ASSIGN_OR_RETURN(response, ReceiveDue(stream, patience() + stall,
                                          {success, SubscribeAnswer::kBatch,
                                           SubscribeAnswer::kFailure}));
    if (!response.has_batch()) return response;
    RETURN_IF_ERROR(TakeBatch(*response.mutable_batch(), target));
    if (response.batch().lent())
      RETURN_IF_ERROR(stream.Send(request, patience()));
    if (response.batch().last()) RETURN_IF_ERROR(Acknowledge(target));
  }
}

absl::Status Subscriber::TakeBatch(v1::Batch& batch, Target target) {
  if (!batch.same_pieces()) {
    session_->pieces.clear();
    for (const v1::Piece& piece : batch.pieces()) {
      session_->pieces.push_back(FromProto(piece));
    }
  }
  if (batch.has_delta() && target.tensors != nullptr) {
    return gpu::Patch(target.tensors->views(), session_->pieces,
                      std::as_bytes(std::span(batch.delta())));
  }
  gpu::PlacedBuffer source;
  const Mapping* mapping = nullptr;
  if (batch.has_buffer()) {
    std::map<uint64_t, MappedBuffer>& buffers = session_->buffers;
    const uint64_t id = batch.buffer().id();
    if (!buffers.contains(id)) {
      if (buffers.size() == kMostBuffers) buffers.clear();
      const int ordinal = target.tensors != nullptr
                              ? target.tensors->card().ordinal
                              : gpu::kHost;
      ASSIGN_OR_RETURN(buffers[id],
                       session_->connection->Map(batch.buffer(),
                                                 /*writable=*/false, ordinal));
    }
    source = buffers[id].placed;
    mapping = &buffers[id].host;
  } else {
    source.bytes = std::as_writable_bytes(std::span(*batch.mutable_data()));
  }
  return target.sink != nullptr
             ? target.sink->Copy(session_->pieces, source.bytes, mapping)
             : gpu::Scatter(target.tensors->views(), session_->pieces, source);
}

absl::Status Subscriber::Acknowledge(Target target) {
  const Clock::time_point start = Clock::now();
  ASSIGN_OR_RETURN(const std::vector<Digest> digests,
                   target.sink != nullptr ? target.sink->Digests()
                                          : DigestsOf(*target.tensors));
  v1::SubscribeRequest request;
  request.mutable_acknowledge()->set_verification(v1::VERIFICATION_READ_BACK);
  request.mutable_acknowledge()->set_digests(ToBytes(digests));
  request.mutable_acknowledge()->set_verify_seconds(SecondsSince(start));
  return session_->stream->Send(request, patience());
}

}  // namespace unstick
