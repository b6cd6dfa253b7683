#include "bridge/server/grpc_server.h"

#include <grpc/support/log.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <spdlog/spdlog.h>

#include "base/text.h"
#include "bridge/server/control.h"
#include "bridge/sidecar/publish_session.h"
#include "bridge/sidecar/subscribe_session.h"
#include "proto/grpc_runtime.h"
#include "unstick/v1/control.grpc.pb.h"
#include "unstick/v1/weights.grpc.pb.h"

namespace unstick {
namespace {

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()),
          Printable(MessageOf(status))};
}

template <typename Stream>
auto SenderTo(Stream* stream) {
  return [stream](const auto& response) {
    return stream->Write(response) ? absl::OkStatus()
                                   : absl::CancelledError("it disconnected");
  };
}

Cancelled CancelledOf(grpc::ServerContext* context) {
  return [context] { return context->IsCancelled(); };
}

template <typename Session, typename Response, typename Request>
grpc::Status RunSession(const Sidecar& sidecar, grpc::ServerContext* context,
                        grpc::ServerReaderWriter<Response, Request>* stream) {
  Session session(sidecar, SenderTo(stream), CancelledOf(context));
  for (Request request; stream->Read(&request);) {
    const absl::Status status = session.Handle(request);
    if (!status.ok()) return ToGrpc(status);
  }
  return grpc::Status::OK;
}

class Weights final : public v1::WeightService::Service {
 public:
  explicit Weights(const Sidecar& sidecar) : sidecar_(sidecar) {}

  grpc::Status Publish(
      grpc::ServerContext* context,
      grpc::ServerReaderWriter<v1::PublishResponse, v1::PublishRequest>* stream)
      override {
    return RunSession<PublishSession>(sidecar_, context, stream);
  }

  grpc::Status Subscribe(
      grpc::ServerContext* context,
      grpc::ServerReaderWriter<v1::SubscribeResponse, v1::SubscribeRequest>*
          stream) override {
    return RunSession<SubscribeSession>(sidecar_, context, stream);
  }

 private:
  const Sidecar& sidecar_;
};

class Control final : public v1::ControlService::Service {
 public:
  explicit Control(const Sidecar& sidecar) : sidecar_(sidecar) {}

  grpc::Status GetSidecar(grpc::ServerContext* /*context*/,
                          const v1::GetSidecarRequest* /*request*/,
                          v1::GetSidecarResponse* response) override {
    *response->mutable_sidecar() = control::Describe(sidecar_);
    return grpc::Status::OK;
  }

  grpc::Status GetRun(grpc::ServerContext* /*context*/,
                      const v1::GetRunRequest* request,
                      v1::GetRunResponse* response) override {
    return ToGrpc(control::GetRun(sidecar_, *request, *response));
  }

  grpc::Status ListVersions(grpc::ServerContext* /*context*/,
                            const v1::ListVersionsRequest* request,
                            v1::ListVersionsResponse* response) override {
    return ToGrpc(control::ListVersions(sidecar_, *request, *response));
  }

  grpc::Status WatchVersions(
      grpc::ServerContext* context, const v1::WatchVersionsRequest* request,
      grpc::ServerWriter<v1::WatchVersionsResponse>* stream) override {
    return ToGrpc(control::WatchVersions(sidecar_, *request, SenderTo(stream),
                                         CancelledOf(context)));
  }

  grpc::Status GetStatus(grpc::ServerContext* /*context*/,
                         const v1::GetStatusRequest* request,
                         v1::GetStatusResponse* response) override {
    return ToGrpc(control::GetStatus(sidecar_, *request, *response));
  }

 private:
  const Sidecar& sidecar_;
};

class RunningServer final : public GrpcServer {
 public:
  explicit RunningServer(const Sidecar& sidecar)
      : weights_(sidecar), control_(sidecar) {}

  // Sessions never end by themselves. The grace lets answers get out.
  ~RunningServer() override {
    if (server_ == nullptr) return;
    server_->GetHealthCheckService()->Shutdown();
    server_->Shutdown(std::chrono::system_clock::now() +
                      std::chrono::milliseconds(200));
  }

  absl::Status Listen(std::vector<Address>& addresses) {
    gpr_set_log_function([](gpr_log_func_args* entry) {
      spdlog::debug("gRPC: {}", entry->message);
    });
    KeepGrpcRunning();
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    // With it, a second sidecar would silently share the port.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    // Finds clients whose host has vanished, and lets them do the same.
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 600'000);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
    builder.RegisterService(&weights_).RegisterService(&control_);
    std::vector<int> ports(addresses.size());
    std::vector<std::string> names;
    for (size_t i = 0; i < addresses.size(); ++i) {
      names.push_back(addresses[i].ToString());
      builder.AddListeningPort(
          addresses[i].is_unix() ? addresses[i].ToGrpc() : names[i],
          grpc::InsecureServerCredentials(), &ports[i]);
    }
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return Unavailable(
          "cannot listen on {}: it is in use, or is not an address of this "
          "host",
          JoinSome(names));
    }
    for (size_t i = 0; i < addresses.size(); ++i) addresses[i].port = ports[i];
    for (const char* service : {v1::WeightService::service_full_name(),
                                v1::ControlService::service_full_name()}) {
      server_->GetHealthCheckService()->SetServingStatus(service, true);
    }
    return absl::OkStatus();
  }

 private:
  Weights weights_;
  Control control_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(
    const Sidecar& sidecar, std::vector<Address>& addresses) {
  auto server = std::make_unique<RunningServer>(sidecar);
  RETURN_IF_ERROR(server->Listen(addresses));
  return server;
}

}  // namespace unstick
