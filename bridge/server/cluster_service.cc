#include "bridge/server/cluster_service.h"

#include <thread>

#include "bridge/coordinator/sessions.h"
#include "unstick/v1/cluster.grpc.pb.h"

namespace unstick {
namespace {

template <typename Response, typename Request>
using Stream = grpc::ServerReaderWriter<Response, Request>;

Cluster::HangUp HangUpOf(grpc::ServerContext* context) {
  return [context] { context->TryCancel(); };
}

template <typename Response, typename Request>
absl::Status Converse(Dialogue<Request, Response>& session,
                      grpc::ServerContext* context,
                      Stream<Response, Request>* stream) {
  for (Request request; stream->Read(&request);) {
    ASSIGN_OR_RETURN(const auto response,
                     session.Ask(request, CancelledOf(context)));
    stream->Write(response);
  }
  return absl::OkStatus();
}

absl::Status Preside(Coordinator& coordinator, grpc::ServerContext* context,
                     Stream<v1::AttendResponse, v1::AttendRequest>* stream) {
  AttendSession session(coordinator, /*in_process=*/false, HangUpOf(context));
  const std::jthread writer([&] {
    session.orders().Drain(
        [&](const auto& order) { return stream->Write(order); });
  });
  absl::Status status;
  for (v1::AttendRequest request; status.ok() && stream->Read(&request);) {
    status = session.Handle(std::exchange(request, {}));
  }
  session.Close();
  return status;
}

class ClusterCalls final : public v1::ClusterService::Service {
 public:
  ClusterCalls(Coordinator& coordinator, Door& door)
      : coordinator_(coordinator), door_(door) {}

  grpc::Status Attend(
      grpc::ServerContext* context,
      Stream<v1::AttendResponse, v1::AttendRequest>* stream) override {
    return door_.Stay(context, Right::kJoin,
                      [&] { return Preside(coordinator_, context, stream); });
  }

  grpc::Status TakeSeat(
      grpc::ServerContext* context,
      Stream<v1::TakeSeatResponse, v1::TakeSeatRequest>* stream) override {
    return door_.Stay(context, Right::kJoin, [&] {
      return Converse(*MakeSeatSession(coordinator_, HangUpOf(context)),
                      context, stream);
    });
  }

  grpc::Status Follow(
      grpc::ServerContext* context,
      Stream<v1::FollowResponse, v1::FollowRequest>* stream) override {
    return door_.Stay(context, Right::kJoin, [&] {
      return Converse(*MakeFollowSession(coordinator_, HangUpOf(context)),
                      context, stream);
    });
  }

 private:
  Coordinator& coordinator_;
  Door& door_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeClusterService(Coordinator& coordinator,
                                                  Door& door) {
  return std::make_unique<ClusterCalls>(coordinator, door);
}

}  // namespace unstick
