// How a sidecar reaches its coordinator, in this process or over gRPC. Both
// ways carry the messages of cluster.proto, so the sidecar has one logic.
#ifndef UNSTICK_BRIDGE_COORDINATOR_CHANNEL_H_
#define UNSTICK_BRIDGE_COORDINATOR_CHANNEL_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/wait.h"
#include "unstick/v1/cluster.pb.h"

namespace unstick {

class StatsApi;

// One stream of questions and answers. After an error it is of no further use,
// and kUnavailable means that the membership has ended.
template <typename Request, typename Response>
class Dialogue {
 public:
  virtual ~Dialogue() = default;
  virtual absl::StatusOr<Response> Ask(const Request& request,
                                       const Cancelled& cancelled) = 0;
};
using RankDialogue = Dialogue<v1::ConnectRankRequest, v1::ConnectRankResponse>;
using SubscriberDialogue =
    Dialogue<v1::ConnectSubscriberRequest, v1::ConnectSubscriberResponse>;

// One membership. Thread-safe.
class MemberConnection {
 public:
  virtual ~MemberConnection() = default;

  // Does not wait. The first is Hello.
  virtual void Send(v1::ConnectMemberRequest request) = 0;
  // Nothing, if the deadline comes first.
  virtual absl::StatusOr<std::optional<v1::ConnectMemberResponse>> Receive(
      Clock::time_point deadline) = 0;
  // Also ends the waits of its dialogues.
  virtual void Close() = 0;

  virtual std::unique_ptr<RankDialogue> ConnectRank() = 0;
  virtual std::unique_ptr<SubscriberDialogue> ConnectSubscriber() = 0;
};

// Thread-safe.
class CoordinatorChannel {
 public:
  using OnVersion =
      std::function<absl::Status(const v1::WatchVersionsResponse&)>;

  virtual ~CoordinatorChannel() = default;

  // "the coordinator at host:7316"
  virtual std::string Name() const = 0;
  virtual bool in_process() const = 0;
  // The numeric address from which this host reaches it.
  virtual absl::StatusOr<std::string> LocalIp() const = 0;
  virtual std::shared_ptr<MemberConnection> ConnectMember() = 0;
  virtual StatsApi& stats() = 0;

  // The calls of ControlService that are the coordinator's to answer.
  virtual absl::Status GetRun(const v1::GetRunRequest& request,
                              v1::GetRunResponse& response) = 0;
  virtual absl::Status ListVersions(const v1::ListVersionsRequest& request,
                                    v1::ListVersionsResponse& response) = 0;
  virtual absl::Status GetStatus(const v1::GetStatusRequest& request,
                                 v1::GetStatusResponse& response) = 0;
  virtual absl::Status FindSidecar(const v1::FindSidecarRequest& request,
                                   v1::FindSidecarResponse& response) = 0;
  virtual absl::Status AddEngine(const v1::AddEngineRequest& request,
                                 v1::AddEngineResponse& response,
                                 const Cancelled& cancelled) = 0;
  virtual absl::Status RemoveEngine(const v1::RemoveEngineRequest& request,
                                    v1::RemoveEngineResponse& response,
                                    const Cancelled& cancelled) = 0;
  virtual absl::Status AwaitEngines(const v1::AwaitEnginesRequest& request,
                                    v1::AwaitEnginesResponse& response,
                                    const Cancelled& cancelled) = 0;
  virtual absl::Status ListRuns(const v1::ListRunsRequest& request,
                                v1::ListRunsResponse& response) = 0;
  virtual absl::Status DeleteRun(const v1::DeleteRunRequest& request,
                                 v1::DeleteRunResponse& response,
                                 const Cancelled& cancelled) = 0;
  virtual absl::Status PinVersion(const v1::PinVersionRequest& request,
                                  v1::PinVersionResponse& response,
                                  const Cancelled& cancelled) = 0;
  virtual absl::Status UnpinVersion(const v1::UnpinVersionRequest& request,
                                    v1::UnpinVersionResponse& response,
                                    const Cancelled& cancelled) = 0;
  virtual absl::Status RollBack(const v1::RollBackRequest& request,
                                v1::RollBackResponse& response,
                                const Cancelled& cancelled) = 0;
  // Returns only when the caller has gone, or on an error.
  virtual absl::Status WatchVersions(const v1::WatchVersionsRequest& request,
                                     const OnVersion& send,
                                     const Cancelled& cancelled) = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_CHANNEL_H_
