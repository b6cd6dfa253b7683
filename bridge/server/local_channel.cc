#include "bridge/server/local_channel.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/text.h"
#include "bridge/coordinator/identity.h"
#include "bridge/coordinator/lag.h"
#include "bridge/coordinator/sessions.h"
#include "bridge/stats/local_api.h"
#include "model/names.h"
#include "proto/convert.h"

namespace unstick {
namespace {

constexpr uint32_t kPage = 1000;

class LocalMemberConnection final : public MemberConnection {
 public:
  explicit LocalMemberConnection(Coordinator& coordinator)
      : coordinator_(coordinator),
        session_(coordinator, /*in_process=*/true, [] {}) {}

  void Send(v1::ConnectMemberRequest request) override {
    const absl::Status status = session_.Handle(std::move(request));
    if (!status.ok()) session_.orders().Close(status);
  }
  absl::StatusOr<std::optional<v1::ConnectMemberResponse>> Receive(
      Clock::time_point deadline) override {
    return session_.orders().Pop(deadline);
  }
  void Close() override { session_.Close(); }

  std::unique_ptr<RankDialogue> ConnectRank() override {
    return MakeRankSession(coordinator_, [] {});
  }
  std::unique_ptr<SubscriberDialogue> ConnectSubscriber() override {
    return MakeSubscriberSession(coordinator_, [] {});
  }

 private:
  Coordinator& coordinator_;
  MemberSession session_;
};

class LocalChannel final : public CoordinatorChannel {
 public:
  LocalChannel(Coordinator& coordinator, Fleet& fleet)
      : coordinator_(coordinator),
        fleet_(fleet),
        stats_(MakeLocalStatsApi(
            *this, coordinator.statistics(),
            std::bind_front(&Coordinator::IsOwn, &coordinator))) {}

  std::string Name() const override {
    return "the coordinator in this process";
  }
  bool in_process() const override { return true; }
  absl::StatusOr<std::string> LocalIp() const override { return "127.0.0.1"; }
  std::shared_ptr<MemberConnection> ConnectMember() override {
    return std::make_shared<LocalMemberConnection>(coordinator_);
  }
  StatsApi& stats() override { return *stats_; }

  absl::Status GetRun(const v1::GetRunRequest& request,
                      v1::GetRunResponse& response) override {
    ASSIGN_OR_RETURN(const std::string run, RunName(request.run()));
    ASSIGN_OR_RETURN(const RunRecord record, coordinator_.GetRun(run));
    *response.mutable_current() = record.current;
    *response.mutable_definition() = ToProto(*record.definition);
    if (request.without_files()) response.mutable_definition()->clear_files();
    return absl::OkStatus();
  }

  absl::Status ListVersions(const v1::ListVersionsRequest& request,
                            v1::ListVersionsResponse& response) override {
    ASSIGN_OR_RETURN(const std::string run, RunName(request.run()));
    std::optional<uint64_t> after;
    if (request.has_after()) after = request.after();
    const uint32_t limit =
        request.limit() == 0 ? kPage : std::min(request.limit(), kPage);
    const DiskSurvey survey =
        request.check_disk() ? coordinator_.CheckDisk(run) : DiskSurvey();
    if (!survey.silent.empty()) {
      response.set_warning(
          fmt::format("sidecar {} did not answer, so more may be on disk",
                      JoinSome(survey.silent)));
    }
    ASSIGN_OR_RETURN(const std::vector<v1::Version> versions,
                     coordinator_.ListVersions(run, after, limit));
    response.mutable_versions()->Assign(versions.begin(), versions.end());
    return absl::OkStatus();
  }

  absl::Status WatchVersions(const v1::WatchVersionsRequest& request,
                             const OnVersion& send,
                             const Cancelled& cancelled) override {
    ASSIGN_OR_RETURN(const std::string run, RunName(request.run()));
    uint64_t after = request.after();
    if (!request.has_after() ||
        !coordinator_.IsOwn(run, after, request.identity())) {
      after = BeforeCurrent(coordinator_.CurrentVersion(run));
    }
    // A later run of that name would give the same numbers out again.
    Cluster& cluster = coordinator_.cluster();
    const auto is_deleted = [&, own = cluster.IncarnationOf(run)] {
      return cluster.IncarnationOf(run) > own;
    };
    while (!cancelled()) {
      const bool committed = coordinator_.AwaitCommit(
          run, after, After(60), [&] { return is_deleted() || cancelled(); });
      if (is_deleted()) return NotFound("run {} has been deleted", Quoted(run));
      if (!committed) continue;
      ASSIGN_OR_RETURN(std::vector<v1::Version> versions,
                       coordinator_.ListVersions(run, after, kPage));
      for (v1::Version& version : versions) {
        after = version.number();
        v1::WatchVersionsResponse response;
        *response.mutable_version() = std::move(version);
        RETURN_IF_ERROR(send(response));
      }
    }
    return absl::CancelledError("the watch was cancelled");
  }

  absl::Status GetStatus(const v1::GetStatusRequest& request,
                         v1::GetStatusResponse& response) override {
    ASSIGN_OR_RETURN(
        const std::vector<v1::RunStatus> runs,
        coordinator_.Describe(request.run(), fleet_.Describe(request.run())));
    response.mutable_runs()->Assign(runs.begin(), runs.end());
    coordinator_.cluster().Describe(response);
    return absl::OkStatus();
  }

  absl::Status FindSidecar(const v1::FindSidecarRequest& request,
                           v1::FindSidecarResponse& response) override {
    response = coordinator_.cluster().Find(request);
    return absl::OkStatus();
  }

  absl::Status AddEngine(const v1::AddEngineRequest& request,
                         v1::AddEngineResponse& response,
                         const Cancelled& cancelled) override {
    ASSIGN_OR_RETURN(*response.mutable_engine(),
                     fleet_.Add(request.spec(), cancelled));
    return absl::OkStatus();
  }

  absl::Status RemoveEngine(const v1::RemoveEngineRequest& request,
                            v1::RemoveEngineResponse& response,
                            const Cancelled& /*cancelled*/) override {
    ASSIGN_OR_RETURN(*response.mutable_engine(), fleet_.Remove(request.name()));
    return absl::OkStatus();
  }

  absl::Status AwaitEngines(const v1::AwaitEnginesRequest& request,
                            v1::AwaitEnginesResponse& response,
                            const Cancelled& cancelled) override {
    ASSIGN_OR_RETURN(const std::string run, RunName(request.run()));
    if (!coordinator_.IsOwn(run, request.version(), request.identity())) {
      return Refused("{}", NotOwnVersion(run, request.version()));
    }
    ASSIGN_OR_RETURN(const auto engines,
                     fleet_.Await(run, request.version(),
                                  request.timeout_seconds(), cancelled));
    response.mutable_engines()->Assign(engines.begin(), engines.end());
    return absl::OkStatus();
  }

  absl::Status ListRuns(const v1::ListRunsRequest& /*request*/,
                        v1::ListRunsResponse& response) override {
    for (v1::RunSummary& run : coordinator_.ListRuns()) {
      run.set_engines(fleet_.Describe(run.name()).size());
      *response.add_runs() = std::move(run);
    }
    return absl::OkStatus();
  }

  absl::Status DeleteRun(const v1::DeleteRunRequest& request,
                         v1::DeleteRunResponse& response,
                         const Cancelled& /*cancelled*/) override {
    RETURN_IF_ERROR(CheckName("run name", request.run()));
    std::vector<std::string> engines;
    for (const v1::EngineStatus& engine : fleet_.Describe(request.run()))
      engines.push_back(Quoted(engine.spec().name()));
    if (!engines.empty()) {
      return Refused(
          "run {} cannot be deleted while it has the engine {}: see `unstick "
          "engines remove`",
          Quoted(request.run()), JoinSome(engines));
    }
    ASSIGN_OR_RETURN(*response.mutable_run(),
                     coordinator_.DeleteRun(request.run()));
    return absl::OkStatus();
  }

  absl::Status PinVersion(const v1::PinVersionRequest& request,
                          v1::PinVersionResponse& response,
                          const Cancelled& cancelled) override {
    ASSIGN_OR_RETURN(
        response, coordinator_.Pin(request.version(), request.timeout_seconds(),
                                   cancelled));
    return absl::OkStatus();
  }

  absl::Status UnpinVersion(const v1::UnpinVersionRequest& request,
                            v1::UnpinVersionResponse& response,
                            const Cancelled& /*cancelled*/) override {
    ASSIGN_OR_RETURN(*response.mutable_version(),
                     coordinator_.Unpin(request.version()));
    return absl::OkStatus();
  }

  absl::Status RollBack(const v1::RollBackRequest& request,
                        v1::RollBackResponse& response,
                        const Cancelled& cancelled) override {
    ASSIGN_OR_RETURN(
        response, coordinator_.RollBack(request.version(),
                                        request.timeout_seconds(), cancelled));
    return absl::OkStatus();
  }

 private:
  Coordinator& coordinator_;
  Fleet& fleet_;
  const std::unique_ptr<StatsApi> stats_;
};

}  // namespace

std::unique_ptr<CoordinatorChannel> MakeLocalChannel(Coordinator& coordinator,
                                                     Fleet& fleet) {
  return std::make_unique<LocalChannel>(coordinator, fleet);
}

}  // namespace unstick
