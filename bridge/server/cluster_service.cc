#include "bridge/server/cluster_service.h"

#include <thread>

#include "bridge/coordinator/sessions.h"
#include "bridge/server/grpc_status.h"
#include "unstick/v1/cluster.grpc.pb.h"

namespace unstick {
namespace {

template <typename Response, typename Request>
using Stream = grpc::ServerReaderWriter<Response, Request>;

Cluster::HangUp HangUpOf(grpc::ServerContext* context) {
  return [context] { context->TryCancel(); };
}

template <typename Response, typename Request>
grpc::Status Converse(Dialogue<Request, Response>& session,
                      grpc::ServerContext* context,
                      Stream<Response, Request>* stream) {
  for (Request request; stream->Read(&request);) {
    const auto response = session.Ask(request, CancelledOf(context));
    if (!response.ok()) return ToGrpc(response.status());
    stream->Write(*response);
  }
  return grpc::Status::OK;
}

class ClusterCalls final : public v1::ClusterService::Service {
 public:
  explicit ClusterCalls(Coordinator& coordinator) : coordinator_(coordinator) {}

  grpc::Status Attend(
      grpc::ServerContext* context,
      Stream<v1::AttendResponse, v1::AttendRequest>* stream) override {
    AttendSession session(coordinator_, /*in_process=*/false,
                          HangUpOf(context));
    const std::jthread writer([&] {
      session.orders().Drain(
          [&](const auto& order) { return stream->Write(order); });
    });
    absl::Status status;
    for (v1::AttendRequest request; status.ok() && stream->Read(&request);) {
      status = session.Handle(std::exchange(request, {}));
    }
    session.Close();
    return ToGrpc(status);
  }

  grpc::Status TakeSeat(
      grpc::ServerContext* context,
      Stream<v1::TakeSeatResponse, v1::TakeSeatRequest>* stream) override {
    return Converse(*MakeSeatSession(coordinator_, HangUpOf(context)), context,
                    stream);
  }

  grpc::Status Follow(
      grpc::ServerContext* context,
      Stream<v1::FollowResponse, v1::FollowRequest>* stream) override {
    return Converse(*MakeFollowSession(coordinator_, HangUpOf(context)),
                    context, stream);
  }

 private:
  Coordinator& coordinator_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeClusterService(Coordinator& coordinator) {
  return std::make_unique<ClusterCalls>(coordinator);
}

}  // namespace unstick
