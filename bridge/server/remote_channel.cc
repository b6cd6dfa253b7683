#include "bridge/server/remote_channel.h"

#include <atomic>
#include <thread>
#include <utility>

#include "base/mailbox.h"
#include "base/mutex.h"
#include "bridge/stats/api.h"
#include "proto/grpc_channel.h"
#include "unstick/v1/cluster.grpc.pb.h"
#include "unstick/v1/control.grpc.pb.h"
#include "unstick/v1/stats.grpc.pb.h"

namespace unstick {
namespace {

constexpr double kPollSeconds = 0.05;
constexpr double kCallSeconds = 2.5;  // Below the clients' grace.
constexpr double kStatsSeconds = 20;

// What a connection shares with its dialogues, which may outlive it.
struct Line {
  // Why a stream has ended.
  absl::Status Explain(const grpc::Status& status) const {
    const std::string hint = TlsHint(status, address, passport);
    if (hint.empty())
      return FromGrpc(status.ok() ? grpc::Status::CANCELLED : status, peer);
    return Unavailable("{} does not answer: {}", peer, hint);
  }

  std::string peer;
  Address address;
  Passport passport;
  std::unique_ptr<v1::ClusterService::Stub> stub;
  std::atomic<bool> closed = false;
};

// A stream between two mailboxes, so that no caller blocks in gRPC.
template <typename Request, typename Response>
class Duplex {
 public:
  template <typename Method>
  Duplex(const std::shared_ptr<Line>& line, Method method)
      : reader_([this, line, method] { Pump(*line, method); }) {}

  ~Duplex() { Close(); }

  void Send(Request request) { outbox_.Push(std::move(request)); }
  auto Receive(Clock::time_point deadline) { return inbox_.Pop(deadline); }

  // Whatever this process does next then finds the coordinator's side gone.
  void Finish() {
    outbox_.Close(absl::CancelledError());
    const Clock::time_point deadline = After(1);
    while (Clock::now() < deadline && inbox_.Pop(deadline).ok()) {
    }
  }
  void Close() { context_.TryCancel(); }

 private:
  template <typename Method>
  void Pump(const Line& line, Method method) {
    ShowToken(line.passport, context_);
    const auto stream = (*line.stub.*method)(&context_);
    {
      const std::jthread writer([&] {
        outbox_.Drain([&](const Request& item) { return stream->Write(item); });
        stream->WritesDone();
      });
      for (Response item; stream->Read(&item);) {
        inbox_.Push(std::exchange(item, {}));
      }
      outbox_.Close(absl::CancelledError());
    }
    inbox_.Close(line.Explain(stream->Finish()));
  }

  grpc::ClientContext context_;
  Mailbox<Request> outbox_;
  Mailbox<Response> inbox_;
  std::jthread reader_;
};

template <typename Request, typename Response>
class RemoteDialogue final : public Dialogue<Request, Response> {
 public:
  template <typename Method>
  RemoteDialogue(const std::shared_ptr<Line>& line, Method method)
      : line_(line), stream_(line, method) {}

  ~RemoteDialogue() override {
    if (!asking_ && !line_->closed) stream_.Finish();
  }

  // Its deadlines are the heartbeat's and the client's.
  absl::StatusOr<Response> Ask(const Request& request,
                               const Cancelled& cancelled) override {
    asking_ = true;
    stream_.Send(request);
    while (!line_->closed) {
      ASSIGN_OR_RETURN(std::optional<Response> answer,
                       stream_.Receive(After(kPollSeconds)));
      asking_ = !answer;
      if (answer) return *std::move(answer);
      if (cancelled()) return absl::CancelledError("the client has gone");
    }
    return Unavailable("lost {}", line_->peer);
  }

 private:
  const std::shared_ptr<Line> line_;
  Duplex<Request, Response> stream_;
  bool asking_ = false;
};

using Members = v1::ClusterService::Stub;

class RemoteMemberConnection final : public MemberConnection {
 public:
  explicit RemoteMemberConnection(const std::shared_ptr<Line>& line)
      : line_(line), stream_(line, &Members::ConnectMember) {}

  void Send(v1::ConnectMemberRequest request) override {
    stream_.Send(std::move(request));
  }
  absl::StatusOr<std::optional<v1::ConnectMemberResponse>> Receive(
      Clock::time_point deadline) override {
    auto order = stream_.Receive(deadline);
    // A full coordinator may have room later, and giving up loses the weights.
    if (!absl::IsResourceExhausted(order.status())) return order;
    return Unavailable("{}: {}", line_->peer, MessageOf(order.status()));
  }
  void Close() override {
    line_->closed = true;
    stream_.Close();
  }

  std::unique_ptr<RankDialogue> ConnectRank() override {
    return std::make_unique<
        RemoteDialogue<v1::ConnectRankRequest, v1::ConnectRankResponse>>(
        line_, &Members::ConnectRank);
  }
  std::unique_ptr<SubscriberDialogue> ConnectSubscriber() override {
    return std::make_unique<RemoteDialogue<v1::ConnectSubscriberRequest,
                                           v1::ConnectSubscriberResponse>>(
        line_, &Members::ConnectSubscriber);
  }

 private:
  const std::shared_ptr<Line> line_;
  Duplex<v1::ConnectMemberRequest, v1::ConnectMemberResponse> stream_;
};

using ControlStub = v1::ControlService::Stub;
using StatsStub = v1::StatsService::Stub;

// Ends the call when its own caller has gone.
std::jthread Watchdog(grpc::ClientContext& context,
                      const Cancelled& cancelled) {
  return std::jthread([&](const std::stop_token& stop) {
    while (!stop.stop_requested() && !cancelled()) {
      SleepUnlessStopped(kPollSeconds, stop);
    }
    context.TryCancel();
  });
}

class RemoteChannel final : public CoordinatorChannel, private StatsApi {
 public:
  RemoteChannel(Address address, Passport passport)
      : address_(std::move(address)),
        passport_(std::move(passport)),
        channel_(MakeChannel(address_, passport_)) {}

  std::string Name() const override {
    return "the coordinator at " + address_.ToString();
  }
  bool in_process() const override { return false; }
  absl::StatusOr<std::string> LocalIp() const override {
    if (address_.IsLoopback()) return "127.0.0.1";
    return LocalAddressToward(address_.host);
  }

  // On a new connection, since the old one may be dead without knowing it.
  std::shared_ptr<MemberConnection> ConnectMember() override {
    const auto line = std::make_shared<Line>();
    line->peer = Name();
    line->address = address_;
    line->passport = passport_;
    std::shared_ptr<grpc::Channel> channel = MakeChannel(address_, passport_);
    line->stub = v1::ClusterService::NewStub(channel);
    {
      const MutexLock lock(mutex_);
      channel_.swap(channel);
    }
    return std::make_shared<RemoteMemberConnection>(line);
  }
  StatsApi& stats() override { return *this; }

  absl::Status GetRun(const v1::GetRunRequest& request,
                      v1::GetRunResponse& response) override {
    return Call(&ControlStub::GetRun, request, response);
  }
  absl::Status ListVersions(const v1::ListVersionsRequest& request,
                            v1::ListVersionsResponse& response) override {
    return Call(&ControlStub::ListVersions, request, response);
  }
  absl::Status GetStatus(const v1::GetStatusRequest& request,
                         v1::GetStatusResponse& response) override {
    return Call(&ControlStub::GetStatus, request, response);
  }
  absl::Status FindSidecar(const v1::FindSidecarRequest& request,
                           v1::FindSidecarResponse& response) override {
    return Call(&ControlStub::FindSidecar, request, response);
  }
  absl::Status AddEngine(const v1::AddEngineRequest& request,
                         v1::AddEngineResponse& response,
                         const Cancelled& cancelled) override {
    return LongCall(&ControlStub::AddEngine, request, response, cancelled);
  }
  absl::Status RemoveEngine(const v1::RemoveEngineRequest& request,
                            v1::RemoveEngineResponse& response,
                            const Cancelled& cancelled) override {
    return LongCall(&ControlStub::RemoveEngine, request, response, cancelled);
  }
  absl::Status AwaitEngines(const v1::AwaitEnginesRequest& request,
                            v1::AwaitEnginesResponse& response,
                            const Cancelled& cancelled) override {
    return LongCall(&ControlStub::AwaitEngines, request, response, cancelled);
  }
  absl::Status ListRuns(const v1::ListRunsRequest& request,
                        v1::ListRunsResponse& response) override {
    return Call(&ControlStub::ListRuns, request, response);
  }
  absl::Status DeleteRun(const v1::DeleteRunRequest& request,
                         v1::DeleteRunResponse& response,
                         const Cancelled& cancelled) override {
    return LongCall(&ControlStub::DeleteRun, request, response, cancelled);
  }
  absl::Status PinVersion(const v1::PinVersionRequest& request,
                          v1::PinVersionResponse& response,
                          const Cancelled& cancelled) override {
    return LongCall(&ControlStub::PinVersion, request, response, cancelled);
  }
  absl::Status UnpinVersion(const v1::UnpinVersionRequest& request,
                            v1::UnpinVersionResponse& response,
                            const Cancelled& cancelled) override {
    return LongCall(&ControlStub::UnpinVersion, request, response, cancelled);
  }
  absl::Status RollBack(const v1::RollBackRequest& request,
                        v1::RollBackResponse& response,
                        const Cancelled& cancelled) override {
    return LongCall(&ControlStub::RollBack, request, response, cancelled);
  }

  absl::Status WatchVersions(const v1::WatchVersionsRequest& request,
                             const OnVersion& send,
                             const Cancelled& cancelled) override {
    const std::unique_ptr<ControlStub> stub = Stub();
    grpc::ClientContext context;
    ShowToken(passport_, context);
    const auto stream = stub->WatchVersions(&context, request);
    const std::jthread watchdog = Watchdog(context, cancelled);
    for (v1::WatchVersionsResponse event; stream->Read(&event);) {
      send(event).IgnoreError();  // Then the caller has gone.
    }
    return Relayed(stream->Finish());
  }

 private:
  absl::Status GetStats(const v1::GetStatsRequest& request,
                        v1::GetStatsResponse& response) override {
    return Call<StatsStub>(&StatsStub::GetStats, request, response,
                           kStatsSeconds);
  }
  absl::Status GetAlarms(const v1::GetAlarmsRequest& request,
                         v1::GetAlarmsResponse& response) override {
    return Call<StatsStub>(&StatsStub::GetAlarms, request, response,
                           kStatsSeconds);
  }
  absl::Status ReportMismatch(const v1::ReportMismatchRequest& request,
                              v1::ReportMismatchResponse& response) override {
    return Call<StatsStub>(&StatsStub::ReportMismatch, request, response,
                           kStatsSeconds);
  }
  absl::Status ReportWait(const v1::ReportWaitRequest& request,
                          v1::ReportWaitResponse& response) override {
    return Call<StatsStub>(&StatsStub::ReportWait, request, response);
  }

  template <typename Service = ControlStub>
  std::unique_ptr<Service> Stub() {
    const MutexLock lock(mutex_);
    return std::make_unique<Service>(channel_);
  }

  // The mark tells clients that it is not their sidecar that is lost.
  absl::Status Relayed(const grpc::Status& status) const {
    absl::Status result = FromGrpc(status, Name());
    if (absl::IsUnauthenticated(result) || absl::IsPermissionDenied(result)) {
      return WithContext(Name() + " refuses this sidecar", result);
    }
    if (!absl::IsUnavailable(result) && !absl::IsDeadlineExceeded(result)) {
      return result;
    }
    return Unavailable("{}{} does not answer", kRelayedMark, Name());
  }

  template <typename Service = ControlStub, typename Method, typename Request,
            typename Response>
  absl::Status Call(Method method, const Request& request, Response& response,
                    double seconds = kCallSeconds) {
    grpc::ClientContext context;
    ShowToken(passport_, context);
    context.set_deadline(GrpcDeadline(seconds));
    return Relayed((*Stub<Service>().*method)(&context, request, &response));
  }

  // The client's deadline ends it, so a timeout is the coordinator's own word.
  template <typename Method, typename Request, typename Response>
  absl::Status LongCall(Method method, const Request& request,
                        Response& response, const Cancelled& cancelled) {
    grpc::ClientContext context;
    ShowToken(passport_, context);
    const std::jthread watchdog = Watchdog(context, cancelled);
    const grpc::Status status = (*Stub().*method)(&context, request, &response);
    if (status.error_code() != grpc::DEADLINE_EXCEEDED) return Relayed(status);
    return TimedOut("{}", status.error_message());
  }

  const Address address_;
  const Passport passport_;
  Mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<CoordinatorChannel> MakeRemoteChannel(const Address& address,
                                                      Passport passport) {
  return std::make_unique<RemoteChannel>(address, std::move(passport));
}

}  // namespace unstick
