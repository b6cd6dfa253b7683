#include "clients/cpp/connection.h"

#include <cstdio>
#include <utility>

#include "base/address.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "base/wait.h"
#include "clients/cpp/grpc_session.h"
#include "model/names.h"
#include "unstick/v1/control.grpc.pb.h"
#include "unstick/v1/stats.grpc.pb.h"
#include "unstick/v1/weights.grpc.pb.h"

namespace unstick {
namespace {

absl::StatusOr<Address> Resolve(const std::string& given) {
  const std::string text =
      given.empty() ? Environment("UNSTICK_ADDRESS") : given;
  return text.empty() ? DefaultAddress() : ParseAddress(text);
}

}  // namespace

void PrintWarning(const std::string& message) {
  std::fprintf(stderr, "unstick: warning: %s\n", Printable(message).c_str());
}

struct Connection::State {
  template <typename Stub, typename Request, typename Response>
  absl::Status Call(grpc::Status (Stub::*method)(grpc::ClientContext*,
                                                 const Request&, Response*),
                    const Request& request, Response& response) {
    grpc::ClientContext context;
    ShowToken(passport, context);
    context.set_deadline(GrpcDeadline(options.timeout + kGraceSeconds));
    return FromGrpc((Stub(channel).*method)(&context, request, &response),
                    peer());
  }

  absl::StatusOr<Descriptor> Redeem(const std::string& ticket) const {
    ASSIGN_OR_RETURN(const Descriptor socket, ConnectForPackets(buffer_socket));
    RETURN_IF_ERROR(SendPacket(socket.get(), ticket));
    ASSIGN_OR_RETURN(Packet answer, ReceivePacket(socket.get()));
    if (answer.text == "ok") return std::move(answer.attached);
    return Unavailable("the buffer socket answered {}", Quoted(answer.text));
  }

  absl::StatusOr<v1::Sidecar> Release(bool reclaim) {
    v1::ReleaseDeviceRequest request;
    request.set_reclaim(reclaim);
    request.set_timeout_seconds(options.timeout);
    v1::ReleaseDeviceResponse response;
    RETURN_IF_ERROR(
        Call(&v1::ControlService::Stub::ReleaseDevice, request, response));
    return response.sidecar();
  }

  grpc::Status Greet(bool patient) {
    grpc::ClientContext context;
    ShowToken(passport, context);
    context.set_wait_for_ready(patient);
    context.set_deadline(GrpcDeadline(patient ? options.connect_timeout : 0.1));
    v1::GetSidecarResponse response;
    grpc::Status status = control->GetSidecar(&context, {}, &response);
    sidecar = response.sidecar();
    health_problem = response.health_problem();
    return status;
  }

  absl::Status Connect(const Address& address) {
    // A sidecar may be starting just now.
    grpc::Status status = Greet(/*patient=*/true);
    // Only a call that does not wait is told why there is no connection.
    if (status.error_code() == grpc::DEADLINE_EXCEEDED) {
      status = Greet(/*patient=*/false);
    }
    if (status.ok()) return absl::OkStatus();
    if (status.error_code() == grpc::UNAUTHENTICATED ||
        status.error_code() == grpc::RESOURCE_EXHAUSTED) {
      return WithContext(peer(), FromGrpc(status, peer()));
    }
    const std::string hint = TlsHint(status, address, passport);
    return Unavailable(
        "no sidecar answered at {} within {} s: {}", name,
        options.connect_timeout,
        hint.empty() ? "start one with `unstick serve`, or check the address"
                     : hint);
  }

  std::string peer() const { return "the sidecar at " + name; }

  ConnectOptions options;
  Passport passport;
  std::string name;
  std::string buffer_socket;
  v1::Sidecar sidecar;
  std::string health_problem;
  std::shared_ptr<grpc::Channel> channel;
  std::unique_ptr<v1::ControlService::Stub> control;
  std::unique_ptr<v1::WeightService::Stub> weights;
};

using Control = v1::ControlService::Stub;
using Stats = v1::StatsService::Stub;

Connection::Connection() : state_(std::make_unique<State>()) {}
Connection::~Connection() = default;

absl::StatusOr<std::unique_ptr<Connection>> Connection::Open(
    const ConnectOptions& options) {
  RETURN_IF_ERROR(CheckSeconds("the timeout", options.timeout));
  RETURN_IF_ERROR(CheckSeconds("the connect timeout", options.connect_timeout));
  ASSIGN_OR_RETURN(const Address address, Resolve(options.address));
  std::unique_ptr<Connection> connection(new Connection());
  State& state = *connection->state_;
  state.options = options;
  state.name = address.ToString();
  ASSIGN_OR_RETURN(state.passport, Passport::For(address, options.credentials,
                                                 options.on_warning));
  state.channel = MakeChannel(address, state.passport);
  state.control = v1::ControlService::NewStub(state.channel);
  state.weights = v1::WeightService::NewStub(state.channel);
  RETURN_IF_ERROR(state.Connect(address));
  state.buffer_socket = address.is_unix()
                            ? address.path + std::string(kBufferSocketSuffix)
                            : "@" + state.sidecar.buffer_socket();
  return connection;
}

absl::StatusOr<std::unique_ptr<Connection>> Connection::OpenNear(
    ConnectOptions options, const std::string& gpu) {
  ASSIGN_OR_RETURN(std::unique_ptr<Connection> first, Open(options));
  ASSIGN_OR_RETURN(options.address, first->BetterAddress(gpu));
  if (options.address.empty()) return first;
  return Open(options);
}

absl::StatusOr<std::string> Connection::BetterAddress(const std::string& gpu) {
  const bool alone = sidecar().id().empty();
  if (!alone && (gpu.empty() || gpu == sidecar().gpu())) return "";
  v1::FindSidecarRequest request;
  request.set_gpu(gpu);
  request.set_host(Printable(HostName()));
  v1::FindSidecarResponse found;
  RETURN_IF_ERROR(state_->Call(&Control::FindSidecar, request, found));
  if (alone && found.address().empty()) {
    return Unavailable(
        "{} is a coordinator alone, and no sidecar of this host has joined it: "
        "start one with `unstick serve --join`",
        state_->name);
  }
  return alone || found.gpu() == gpu ? found.address() : "";
}

bool Connection::ShouldMove(const std::string& from_gpu,
                            const std::string& to_gpu) {
  if (from_gpu == to_gpu) return false;
  const absl::StatusOr<std::string> better = BetterAddress(to_gpu);
  return !better.ok() || !better->empty();
}

void Connection::WarnOfDetour(const std::string& gpu,
                              v1::Transport transport) const {
  if ((gpu.empty() || gpu != sidecar().gpu() ||
       transport != v1::TRANSPORT_SHARED) &&
      state_->options.on_warning) {
    state_->options.on_warning(
        fmt::format("the tensors do not share a GPU's memory with {}, so the "
                    "weights pass through host memory",
                    state_->peer()));
  }
}

absl::StatusOr<v1::Sidecar> Connection::ReleaseDevice() {
  return state_->Release(/*reclaim=*/false);
}
absl::StatusOr<v1::Sidecar> Connection::ReclaimDevice() {
  return state_->Release(/*reclaim=*/true);
}

absl::StatusOr<std::vector<v1::RunSummary>> Connection::ListRuns() {
  v1::ListRunsResponse response;
  RETURN_IF_ERROR(
      state_->Call(&Control::ListRuns, v1::ListRunsRequest(), response));
  return std::vector(response.runs().begin(), response.runs().end());
}

absl::StatusOr<v1::RunSummary> Connection::DeleteRun(const std::string& run) {
  RETURN_IF_ERROR(CheckName("run name", run));
  v1::DeleteRunRequest request;
  request.set_run(run);
  v1::DeleteRunResponse response;
  RETURN_IF_ERROR(state_->Call(&Control::DeleteRun, request, response));
  return response.run();
}

absl::StatusOr<v1::PinVersionResponse> Connection::Pin(
    const v1::VersionName& version) {
  RETURN_IF_ERROR(RunName(version.run()).status());
  v1::PinVersionRequest request;
  *request.mutable_version() = version;
  request.set_timeout_seconds(state_->options.timeout);
  v1::PinVersionResponse response;
  RETURN_IF_ERROR(state_->Call(&Control::PinVersion, request, response));
  return response;
}

absl::StatusOr<v1::Version> Connection::Unpin(const v1::VersionName& version) {
  RETURN_IF_ERROR(RunName(version.run()).status());
  v1::UnpinVersionRequest request;
  *request.mutable_version() = version;
  v1::UnpinVersionResponse response;
  RETURN_IF_ERROR(state_->Call(&Control::UnpinVersion, request, response));
  return response.version();
}

absl::StatusOr<v1::RollBackResponse> Connection::RollBack(
    const v1::VersionName& version) {
  RETURN_IF_ERROR(RunName(version.run()).status());
  v1::RollBackRequest request;
  *request.mutable_version() = version;
  request.set_timeout_seconds(state_->options.timeout);
  v1::RollBackResponse response;
  RETURN_IF_ERROR(state_->Call(&Control::RollBack, request, response));
  return response;
}

absl::StatusOr<v1::EngineStatus> Connection::AddEngine(
    const v1::EngineSpec& spec) {
  v1::AddEngineRequest request;
  *request.mutable_spec() = spec;
  v1::AddEngineResponse response;
  RETURN_IF_ERROR(state_->Call(&Control::AddEngine, request, response));
  return response.engine();
}

absl::StatusOr<v1::EngineStatus> Connection::RemoveEngine(
    const std::string& name) {
  RETURN_IF_ERROR(CheckName("engine name", name));
  v1::RemoveEngineRequest request;
  request.set_name(name);
  v1::RemoveEngineResponse response;
  RETURN_IF_ERROR(state_->Call(&Control::RemoveEngine, request, response));
  return response.engine();
}

absl::StatusOr<std::vector<v1::EngineStatus>> Connection::AwaitEngines(
    const std::string& run, uint64_t version,
    const v1::VersionIdentity& identity) {
  v1::AwaitEnginesRequest request;
  ASSIGN_OR_RETURN(*request.mutable_run(), RunName(run));
  request.set_version(version);
  *request.mutable_identity() = identity;
  request.set_timeout_seconds(state_->options.timeout);
  v1::AwaitEnginesResponse response;
  RETURN_IF_ERROR(state_->Call(&Control::AwaitEngines, request, response));
  return std::vector(response.engines().begin(), response.engines().end());
}

absl::StatusOr<v1::GetStatsResponse> Connection::GetStats(
    const v1::GetStatsRequest& request) {
  RETURN_IF_ERROR(RunName(request.run()).status());
  v1::GetStatsResponse response;
  RETURN_IF_ERROR(state_->Call(&Stats::GetStats, request, response));
  return response;
}

absl::StatusOr<v1::GetAlarmsResponse> Connection::GetAlarms(
    const std::string& run) {
  RETURN_IF_ERROR(RunName(run).status());
  v1::GetAlarmsRequest request;
  request.set_run(run);
  v1::GetAlarmsResponse response;
  RETURN_IF_ERROR(state_->Call(&Stats::GetAlarms, request, response));
  return response;
}

absl::StatusOr<v1::ReportMismatchResponse> Connection::ReportMismatch(
    const v1::ReportMismatchRequest& request) {
  RETURN_IF_ERROR(RunName(request.run()).status());
  v1::ReportMismatchResponse response;
  RETURN_IF_ERROR(state_->Call(&Stats::ReportMismatch, request, response));
  return response;
}

const v1::Sidecar& Connection::sidecar() const { return state_->sidecar; }

const std::string& Connection::health_problem() const {
  return state_->health_problem;
}

absl::StatusOr<v1::GetStatusResponse> Connection::GetStatus(
    const std::string& run) {
  RETURN_IF_ERROR(RunName(run).status());
  v1::GetStatusRequest request;
  request.set_run(run);
  v1::GetStatusResponse response;
  RETURN_IF_ERROR(state_->Call(&Control::GetStatus, request, response));
  return response;
}

absl::StatusOr<v1::GetRunResponse> Connection::GetRun(const std::string& run) {
  v1::GetRunRequest request;
  ASSIGN_OR_RETURN(*request.mutable_run(), RunName(run));
  v1::GetRunResponse response;
  RETURN_IF_ERROR(state_->Call(&Control::GetRun, request, response));
  return response;
}

absl::StatusOr<std::vector<v1::Version>> Connection::ListVersions(
    const std::string& run, uint64_t last) {
  v1::ListVersionsRequest request;
  ASSIGN_OR_RETURN(*request.mutable_run(), RunName(run));
  request.set_limit(1);
  v1::ListVersionsResponse page;
  RETURN_IF_ERROR(state_->Call(&Control::ListVersions, request, page));
  const uint64_t newest =
      page.versions().empty() ? 0 : page.versions(0).number();

  std::vector<v1::Version> versions;
  request.set_after(last == 0 || last > newest ? 0 : newest - last);
  request.set_check_disk(true);
  while (request.after() < newest) {
    request.set_limit(std::min<uint64_t>(newest - request.after(), UINT32_MAX));
    RETURN_IF_ERROR(state_->Call(&Control::ListVersions, request, page));
    if (page.versions().empty()) break;
    if (!page.warning().empty() && state_->options.on_warning)
      state_->options.on_warning(page.warning());
    versions.insert(versions.end(), page.versions().begin(),
                    page.versions().end());
    request.set_after(versions.back().number());
  }
  return versions;
}

absl::Status Connection::WatchVersions(
    const std::string& run, std::optional<uint64_t> after,
    std::optional<double> timeout,
    const std::function<bool(const v1::Version&)>& on_version,
    const v1::VersionIdentity& identity) {
  v1::WatchVersionsRequest request;
  ASSIGN_OR_RETURN(*request.mutable_run(), RunName(run));
  if (after) request.set_after(*after);
  *request.mutable_identity() = identity;
  grpc::ClientContext context;
  ShowToken(state_->passport, context);
  if (timeout) {
    RETURN_IF_ERROR(CheckSeconds("the timeout", *timeout));
    context.set_deadline(GrpcDeadline(*timeout));
  }
  const auto stream = state_->control->WatchVersions(&context, request);
  bool wanted = true;
  for (v1::WatchVersionsResponse event; wanted && stream->Read(&event);) {
    wanted = on_version(event.version());
  }
  if (!wanted) context.TryCancel();
  const grpc::Status status = stream->Finish();
  if (!wanted) return absl::OkStatus();
  if (timeout && status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED) {
    return TimedOut("waited {} s for the publishers of run {}", *timeout,
                    Quoted(request.run()));
  }
  return FromGrpc(status.ok() ? grpc::Status::CANCELLED : status,
                  state_->peer());
}

absl::StatusOr<v1::Transport> Connection::ChooseTransport() {
  const v1::Transport asked = state_->options.transport;
  if (asked == v1::TRANSPORT_STREAM) return asked;
  const absl::Status reached = state_->Redeem(state_->sidecar.id()).status();
  if (reached.ok()) return v1::TRANSPORT_SHARED;
  const std::string problem =
      fmt::format("cannot share memory with the sidecar at {}", state_->name);
  if (asked == v1::TRANSPORT_SHARED) {
    return Refused("{}: {}", problem, MessageOf(reached));
  }
  if (state_->options.on_warning) {
    state_->options.on_warning(problem +
                               ", so the weights are streamed over gRPC");
  }
  return v1::TRANSPORT_STREAM;
}

absl::StatusOr<MappedBuffer> Connection::Map(const v1::SharedBuffer& buffer,
                                             bool writable, int ordinal) {
  const absl::StatusOr<Descriptor> fd = state_->Redeem(buffer.ticket());
  if (!fd.ok()) {
    return Unavailable("lost the sidecar at {}: {}", state_->name,
                       MessageOf(fd.status()));
  }
  if (!fd->valid()) return Exhausted("this process has too many open files");
  MappedBuffer mapped;
  if (buffer.on_gpu()) {
    ASSIGN_OR_RETURN(gpu::Gpu * gpu, gpu::Gpu::Get(ordinal));
    ASSIGN_OR_RETURN(mapped.on_gpu,
                     gpu->Import(fd->get(), buffer.size(), writable));
    mapped.placed = {{mapped.on_gpu->data(), buffer.size()}, ordinal};
  } else {
    ASSIGN_OR_RETURN(mapped.host,
                     Mapping::Create(fd->get(), buffer.size(), writable));
    mapped.placed = {mapped.host.bytes()};
  }
  return mapped;
}

std::unique_ptr<PublishStream> Connection::StartPublish() {
  return std::make_unique<GrpcSession<v1::PublishRequest, v1::PublishResponse>>(
      state_->peer(), [&](auto* context, auto* queue) {
        ShowToken(state_->passport, *context);
        return state_->weights->PrepareAsyncPublish(context, queue);
      });
}

std::unique_ptr<SubscribeStream> Connection::StartSubscribe() {
  return std::make_unique<
      GrpcSession<v1::SubscribeRequest, v1::SubscribeResponse>>(
      state_->peer(), [&](auto* context, auto* queue) {
        ShowToken(state_->passport, *context);
        return state_->weights->PrepareAsyncSubscribe(context, queue);
      });
}

v1::VersionIdentity IdentityOf(const v1::Version& version) {
  v1::VersionIdentity identity;
  identity.set_ledger_id(version.ledger_id());
  identity.set_digest(version.digest());
  return identity;
}

}  // namespace unstick
