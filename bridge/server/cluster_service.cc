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

absl::Status Preside(
    Coordinator& coordinator, grpc::ServerContext* context,
    Stream<v1::ConnectMemberResponse, v1::ConnectMemberRequest>* stream) {
  MemberSession session(coordinator, /*in_process=*/false, HangUpOf(context));
  const std::jthread writer([&] {
    session.orders().Drain(
        [&](const auto& order) { return stream->Write(order); });
  });
  absl::Status status;
  for (v1::ConnectMemberRequest request;
       status.ok() && stream->Read(&request);) {
    status = session.Handle(std::exchange(request, {}));
  }
  session.Close();
  return status;
}

class ClusterCalls final : public v1::ClusterService::Service {
 public:
  ClusterCalls(Coordinator& coordinator, CallGuard& guard)
      : coordinator_(coordinator), guard_(guard) {}

  grpc::Status ConnectMember(
      grpc::ServerContext* context,
      Stream<v1::ConnectMemberResponse, v1::ConnectMemberRequest>* stream)
      override {
    return guard_.LongCall(context, Right::kJoin, [&] {
      return Preside(coordinator_, context, stream);
    });
  }

  grpc::Status ConnectRank(grpc::ServerContext* context,
                           Stream<v1::ConnectRankResponse,
                                  v1::ConnectRankRequest>* stream) override {
    return guard_.LongCall(context, Right::kJoin, [&] {
      return Converse(*MakeRankSession(coordinator_, HangUpOf(context)),
                      context, stream);
    });
  }

  grpc::Status ConnectSubscriber(
      grpc::ServerContext* context,
      Stream<v1::ConnectSubscriberResponse, v1::ConnectSubscriberRequest>*
          stream) override {
    return guard_.LongCall(context, Right::kJoin, [&] {
      return Converse(*MakeSubscriberSession(coordinator_, HangUpOf(context)),
                      context, stream);
    });
  }

 private:
  Coordinator& coordinator_;
  CallGuard& guard_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeClusterService(Coordinator& coordinator,
                                                  CallGuard& guard) {
  return std::make_unique<ClusterCalls>(coordinator, guard);
}

}  // namespace unstick
