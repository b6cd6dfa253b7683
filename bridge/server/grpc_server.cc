#include "bridge/server/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "base/release.h"
#include "bridge/access/acceptor.h"
#include "bridge/server/call_guard.h"
#include "bridge/server/cluster_service.h"
#include "bridge/server/options.h"
#include "bridge/server/stats_service.h"
#include "bridge/server/tls_credentials.h"
#include "bridge/sidecar/publish_session.h"
#include "bridge/sidecar/subscribe_session.h"
#include "model/limits.h"
#include "proto/grpc_channel.h"
#include "unstick/v1/control.grpc.pb.h"
#include "unstick/v1/weights.grpc.pb.h"

namespace unstick {
namespace {

constexpr int kMostShortCalls = 4096;

template <typename Stream>
auto SenderTo(Stream* stream) {
  return [stream](const auto& response) {
    return stream->Write(response) ? absl::OkStatus()
                                   : absl::CancelledError("it disconnected");
  };
}

absl::Status NoSidecar() {
  return Refused(
      "this is a coordinator alone, and no sidecar of this host has joined it: "
      "give the address of one, as `unstick status` lists them");
}

class Weights final : public v1::WeightService::Service {
 public:
  Weights(const Sidecar* sidecar, CallGuard& guard)
      : sidecar_(sidecar), guard_(guard) {}

  grpc::Status Publish(
      grpc::ServerContext* context,
      grpc::ServerReaderWriter<v1::PublishResponse, v1::PublishRequest>* stream)
      override {
    return guard_.LongCall(context, Right::kPublish, [&] {
      if (sidecar_ == nullptr) return NoSidecar();
      PublishSession session(*sidecar_, SenderTo(stream), CancelledOf(context));
      for (v1::PublishRequest request; stream->Read(&request);) {
        RETURN_IF_ERROR(session.Handle(request));
      }
      return absl::OkStatus();
    });
  }

  grpc::Status Subscribe(
      grpc::ServerContext* context,
      grpc::ServerReaderWriter<v1::SubscribeResponse, v1::SubscribeRequest>*
          stream) override {
    return guard_.LongCall(context, Right::kRead, [&] {
      if (sidecar_ == nullptr) return NoSidecar();
      return ServeSubscriber(
          *sidecar_, [stream](auto& request) { return stream->Read(&request); },
          SenderTo(stream), CancelledOf(context));
    });
  }

 private:
  const Sidecar* sidecar_;
  CallGuard& guard_;
};

class Control final : public v1::ControlService::Service {
 public:
  Control(const Offered& offered, CallGuard& guard, GrpcServer& server)
      : offered_(offered), guard_(guard), server_(server) {}

  grpc::Status GetSidecar(grpc::ServerContext* context,
                          const v1::GetSidecarRequest* /*request*/,
                          v1::GetSidecarResponse* response) override {
    return guard_.Call(context, Right::kSeeStats, [&] {
      *response->mutable_sidecar() = Describe();
      response->set_health_problem(Printable(MessageOf(server_.Health())));
      return absl::OkStatus();
    });
  }

  grpc::Status GetRun(grpc::ServerContext* context,
                      const v1::GetRunRequest* request,
                      v1::GetRunResponse* response) override {
    return guard_.Call(context, Right::kSeeManifest, [&] {
      return offered_.channel.GetRun(*request, *response);
    });
  }

  grpc::Status ListVersions(grpc::ServerContext* context,
                            const v1::ListVersionsRequest* request,
                            v1::ListVersionsResponse* response) override {
    return guard_.Call(context, Right::kSeeStats, [&] {
      return offered_.channel.ListVersions(*request, *response);
    });
  }

  grpc::Status WatchVersions(
      grpc::ServerContext* context, const v1::WatchVersionsRequest* request,
      grpc::ServerWriter<v1::WatchVersionsResponse>* stream) override {
    return guard_.LongCall(context, Right::kSeeStats, [&] {
      return offered_.channel.WatchVersions(*request, SenderTo(stream),
                                            CancelledOf(context));
    });
  }

  grpc::Status GetStatus(grpc::ServerContext* context,
                         const v1::GetStatusRequest* request,
                         v1::GetStatusResponse* response) override {
    return guard_.Call(context, Right::kSeeStats, [&] {
      absl::Status status = offered_.channel.GetStatus(*request, *response);
      *response->mutable_sidecar() = Describe();
      return status;
    });
  }

  grpc::Status FindSidecar(grpc::ServerContext* context,
                           const v1::FindSidecarRequest* request,
                           v1::FindSidecarResponse* response) override {
    return guard_.Call(context, Right::kSeeStats, [&] {
      return offered_.channel.FindSidecar(*request, *response);
    });
  }

  grpc::Status ReleaseDevice(grpc::ServerContext* context,
                             const v1::ReleaseDeviceRequest* request,
                             v1::ReleaseDeviceResponse* response) override {
    return guard_.Call(context, Right::kPublish, [&] {
      if (offered_.sidecar == nullptr) return NoSidecar();
      absl::Status status =
          offered_.sidecar->ReleaseDevice(*request, CancelledOf(context));
      *response->mutable_sidecar() = Describe();
      return status;
    });
  }

  grpc::Status AddEngine(grpc::ServerContext* context,
                         const v1::AddEngineRequest* request,
                         v1::AddEngineResponse* response) override {
    return guard_.Call(context, Right::kAdminister, [&] {
      return offered_.channel.AddEngine(*request, *response,
                                        CancelledOf(context));
    });
  }

  grpc::Status RemoveEngine(grpc::ServerContext* context,
                            const v1::RemoveEngineRequest* request,
                            v1::RemoveEngineResponse* response) override {
    return guard_.Call(context, Right::kAdminister, [&] {
      return offered_.channel.RemoveEngine(*request, *response,
                                           CancelledOf(context));
    });
  }

  grpc::Status AwaitEngines(grpc::ServerContext* context,
                            const v1::AwaitEnginesRequest* request,
                            v1::AwaitEnginesResponse* response) override {
    return guard_.LongCall(context, Right::kPublish, [&] {
      return offered_.channel.AwaitEngines(*request, *response,
                                           CancelledOf(context));
    });
  }

  grpc::Status ListRuns(grpc::ServerContext* context,
                        const v1::ListRunsRequest* request,
                        v1::ListRunsResponse* response) override {
    return guard_.Call(context, Right::kSeeStats, [&] {
      return offered_.channel.ListRuns(*request, *response);
    });
  }

  grpc::Status DeleteRun(grpc::ServerContext* context,
                         const v1::DeleteRunRequest* request,
                         v1::DeleteRunResponse* response) override {
    return guard_.Call(context, Right::kAdminister, [&] {
      return offered_.channel.DeleteRun(*request, *response,
                                        CancelledOf(context));
    });
  }

  grpc::Status PinVersion(grpc::ServerContext* context,
                          const v1::PinVersionRequest* request,
                          v1::PinVersionResponse* response) override {
    return guard_.Call(context, Right::kPublish, [&] {
      return offered_.channel.PinVersion(*request, *response,
                                         CancelledOf(context));
    });
  }

  grpc::Status UnpinVersion(grpc::ServerContext* context,
                            const v1::UnpinVersionRequest* request,
                            v1::UnpinVersionResponse* response) override {
    return guard_.Call(context, Right::kPublish, [&] {
      return offered_.channel.UnpinVersion(*request, *response,
                                           CancelledOf(context));
    });
  }

  grpc::Status RollBack(grpc::ServerContext* context,
                        const v1::RollBackRequest* request,
                        v1::RollBackResponse* response) override {
    return guard_.Call(context, Right::kPublish, [&] {
      return offered_.channel.RollBack(*request, *response,
                                       CancelledOf(context));
    });
  }

 private:
  v1::Sidecar Describe() const {
    if (offered_.sidecar != nullptr) return offered_.sidecar->Describe();
    v1::Sidecar alone;
    alone.set_ledger_id(offered_.coordinator->ledger_id());
    alone.set_release(kRelease);
    alone.set_device(kNoDevice);
    return alone;
  }

  const Offered offered_;
  CallGuard& guard_;
  GrpcServer& server_;
};

// Without TLS, gRPC has no way to ask reflection's callers for a token.
class NoReflection final : public grpc::ServerBuilderOption {
 public:
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>*
                         plugins) override {
    std::erase_if(*plugins, [](const auto& plugin) {
      return plugin->name() == "proto_server_reflection";
    });
  }
};

using Inlet = std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor>;

Inlet AddInlet(grpc::ServerBuilder& builder,
               std::shared_ptr<grpc::ServerCredentials> credentials) {
  return builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      std::move(credentials));
}

class RunningServer final : public GrpcServer {
 public:
  explicit RunningServer(const Offered& offered)
      : gate_(offered.gate),
        coordinator_(offered.coordinator),
        guard_(gate_),
        weights_(offered.sidecar, guard_),
        control_(offered, guard_, *this),
        stats_(MakeStatsService(offered.channel.stats(), guard_)) {
    if (offered.coordinator != nullptr) {
      cluster_ = MakeClusterService(*offered.coordinator, guard_);
    }
  }

  // Sessions never end by themselves. The grace lets answers get out.
  ~RunningServer() override {
    acceptor_.Stop();
    if (server_ == nullptr) return;
    server_->GetHealthCheckService()->Shutdown();
    server_->Shutdown(std::chrono::system_clock::now() +
                      std::chrono::milliseconds(200));
  }

  void RecheckSessions() override { guard_.Recheck(); }

  absl::Status Health() override {
    if (coordinator_ != nullptr) {
      RETURN_IF_ERROR(WithContext("commits cannot be stored",
                                  coordinator_->ledger().file().Health()));
    }
    RETURN_IF_ERROR(acceptor_.Health());
    if (const auto tls = gate_.certificate()) {
      if (tls->HasExpired()) return Refused("its certificate has expired");
      if (tls->IsEarly()) return Refused("its certificate is not valid yet");
    }
    return guard_.Health();
  }

  void ShowHealth(bool serving) override {
    for (const char* service :
         {"", v1::WeightService::service_full_name(),
          v1::ControlService::service_full_name(), "unstick.v1.StatsService"}) {
      server_->GetHealthCheckService()->SetServingStatus(service, serving);
    }
  }

  absl::Status Listen(std::vector<Address>& addresses) {
    KeepGrpcRunning();
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    const AccessOptions& access = gate_.options();
    if (access.has_tokens() && !access.has_tls()) {
      builder.SetOption(std::make_unique<NoReflection>());
    }
    builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(
        2 * static_cast<int>(access.max_clients) + kMostShortCalls));
    // Finds clients whose host has vanished, and lets them do the same.
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS,
                               kSilentClientMilliseconds);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
    builder.RegisterService(&weights_).RegisterService(&control_);
    builder.RegisterService(stats_.get());
    if (cluster_ != nullptr) builder.RegisterService(cluster_.get());
    for (Address& address : addresses)
      RETURN_IF_ERROR(acceptor_.Listen(address));
    gate_.SetAddresses(addresses);
    plain_ = AddInlet(builder, grpc::InsecureServerCredentials());
    if (access.has_tls()) secure_ = AddInlet(builder, TlsCredentialsOf(gate_));
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return Internal("gRPC's server did not start");
    ShowHealth(true);
    acceptor_.Start([this](const Address& at, int fd) {
      Inlet::element_type::NewConnectionParameters connection;
      connection.fd = fd;
      (at.is_unix() || secure_ == nullptr ? plain_ : secure_)
          ->HandleNewConnection(&connection);
    });
    return absl::OkStatus();
  }

 private:
  Gate& gate_;
  Coordinator* const coordinator_;
  CallGuard guard_;
  Weights weights_;
  Control control_;
  std::unique_ptr<grpc::Service> stats_;
  std::unique_ptr<grpc::Service> cluster_;
  Inlet plain_;
  Inlet secure_;  // Null for no TLS.
  std::unique_ptr<grpc::Server> server_;
  Acceptor acceptor_{Acceptor::Options()};
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(
    const Offered& offered, std::vector<Address>& addresses) {
  auto server = std::make_unique<RunningServer>(offered);
  RETURN_IF_ERROR(server->Listen(addresses));
  return server;
}

}  // namespace unstick
