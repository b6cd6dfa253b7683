// One publishing rank, as the coordinator sees it.
#include <algorithm>
#include <optional>
#include <utility>

#include "base/text.h"
#include "bridge/coordinator/sessions.h"
#include "bridge/stats/statistics.h"
#include "figures/sample.h"
#include "model/names.h"
#include "proto/convert_cluster.h"

namespace unstick {
namespace {

v1::Assignment AssignmentOf(const Placed& placed, uint32_t rank) {
  const ShardPlan& plan = *placed.plan;
  v1::Assignment message;
  *message.mutable_definition() =
      ToProto(*plan.definition, /*with_files=*/false);
  *message.mutable_holding() =
      ToProto(placed.placement.holdings[placed.holder_of_rank[rank]]);
  for (const PlacedShard& shard : plan.ranks[rank]) {
    message.add_tensors(shard.tensor);
  }
  for (int64_t extent : placed.placement.extents[rank]) {
    message.add_extents(extent);
  }
  const std::vector<size_t>& holders = placed.holder_of_rank;
  message.set_writes_scales(std::ranges::find(holders, holders[rank]) ==
                            holders.begin() + rank);
  message.mutable_warnings()->Assign(plan.warnings.begin(),
                                     plan.warnings.end());
  return message;
}

void AssignSample(const ShardPlan& plan, uint32_t rank,
                  std::optional<uint64_t> asked, v1::Assignment& message) {
  const Manifest& manifest = plan.definition->manifest;
  const uint64_t every = SampleEvery(manifest, asked);
  if (asked.value_or(every) != every) {
    message.add_warnings(fmt::format(
        "this model is too large for --sample-every {}, so the statistics "
        "sample one weight in {}",
        asked.value_or(0), every));
  }
  const std::vector<uint64_t> each = SampleEveryOfTensors(manifest, every);
  for (uint32_t i = 0; i < plan.ranks[rank].size(); ++i) {
    const auto& [tensor, original] = plan.ranks[rank][i];
    message.add_sample_every(original == ShardId{rank, i} ? each[tensor] : 0);
  }
}

class RankSession final : public RankDialogue {
 public:
  RankSession(Coordinator& coordinator, Cluster::HangUp hang_up)
      : coordinator_(coordinator), hang_up_(std::move(hang_up)) {}

  absl::StatusOr<v1::ConnectRankResponse> Ask(
      const v1::ConnectRankRequest& request,
      const Cancelled& cancelled) override {
    const absl::Status problem =
        request.has_problem() ? FromProto(request.problem()) : absl::OkStatus();
    v1::ConnectRankResponse response;
    coordinator_.cluster().CountMessages(2);
    absl::Status outcome;
    if (request.has_join() && rank_ == nullptr) {
      RETURN_IF_ERROR(Join(request, *response.mutable_epoch()));
    } else if (request.has_begin() && rank_ != nullptr && !sending_) {
      RETURN_IF_ERROR(
          CheckSeconds("the timeout", request.begin().timeout_seconds()));
      outcome = Begin(request.begin(), problem, cancelled, response);
      // Its client then joins again, which it must do to change its epoch.
      if (absl::IsUnavailable(outcome)) return outcome;
    } else if (request.has_sample() && sending_ &&
               sample_.size() < 2 * kLargestSample * sizeof(float)) {
      sample_ += request.sample();
    } else if (request.has_report() && std::exchange(sending_, false)) {
      RETURN_IF_ERROR(
          CheckSeconds("the timeout", request.report().timeout_seconds()));
      outcome = Finish(request.report(), problem, cancelled, response);
    } else {
      return Invalid("out of order: send Join, then Begin and Report");
    }
    if (absl::IsCancelled(outcome)) return outcome;
    if (!outcome.ok()) *response.mutable_failure() = ToProto(outcome);
    *response.mutable_retain() = rank_->Retain();
    return response;
  }

 private:
  absl::Status Join(const v1::ConnectRankRequest& request, v1::Epoch& epoch) {
    const v1::Join& join = request.join();
    RETURN_IF_ERROR(CheckRank(join.rank(), join.world_size()));
    ASSIGN_OR_RETURN(run_, RunName(join.run()));
    ASSIGN_OR_RETURN(Settings settings, SettingsOf(join));
    ASSIGN_OR_RETURN(sidecar_,
                     coordinator_.cluster().Tie(request.member(), hang_up_));
    number_ = join.rank();
    const bool resumes = join.resume().ledger_id() == coordinator_.ledger_id();
    ASSIGN_OR_RETURN(
        rank_,
        coordinator_.Join({run_, join.rank(), join.world_size(), join.launch(),
                           resumes ? join.resume().number() : 0,
                           std::move(settings), *sidecar_}));
    epoch.set_ledger_id(coordinator_.ledger_id());
    epoch.set_number(rank_->epoch());
    return absl::OkStatus();
  }

  absl::Status Register(const v1::Layout& message) {
    ASSIGN_OR_RETURN(Layout layout, FromProto(message));
    layout_ = std::make_shared<const Layout>(std::move(layout));
    return absl::OkStatus();
  }

  absl::Status Begin(const v1::Begin& begin, absl::Status problem,
                     const Cancelled& cancelled,
                     v1::ConnectRankResponse& response) {
    if (problem.ok() && begin.has_layout()) problem = Register(begin.layout());
    if (problem.ok() && layout_ == nullptr) {
      problem = Invalid("Begin has no layout");
    }
    ASSIGN_OR_RETURN(const Draft draft,
                     rank_->Begin({begin.step(), layout_, problem},
                                  begin.timeout_seconds(), cancelled));
    sending_ = true;
    loading_ = coordinator_.subscribers().LoadingBelow(
        run_, coordinator_.CurrentVersion(run_));
    response.set_draft(draft.id);
    if (std::exchange(placed_, draft.placed) != draft.placed) {
      *response.mutable_assignment() = AssignmentOf(*placed_, number_);
      AssignSample(*placed_->plan, number_,
                   coordinator_.statistics().settings().sample_every,
                   *response.mutable_assignment());
      if (draft.takes_over) {
        response.mutable_assignment()->add_warnings(fmt::format(
            "another job is still publishing to run {}: this step shuts it "
            "out, and its engines will load these weights. Unless this job "
            "replaces it, give each a run of its own",
            Quoted(run_)));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Finish(const v1::ConnectRankRequest::Report& message,
                      const absl::Status& problem, const Cancelled& cancelled,
                      v1::ConnectRankResponse& response) {
    Report report = {{}, message.compared(), message.round_seconds(), problem};
    report.sample = std::exchange(sample_, {}) + message.sample();
    auto tallies =
        FromBytes<Tally>(message.tallies(), layout_->shards.size(), "tallies");
    report.error.Update(tallies.status());
    if (tallies.ok()) report.tallies = *std::move(tallies);
    const Clock::time_point deadline = After(message.timeout_seconds());
    ASSIGN_OR_RETURN(
        *response.mutable_committed(),
        rank_->Finish(std::move(report), message.timeout_seconds(), cancelled));
    if (message.waited_seconds() > 0) {
      const v1::Version& version = response.committed();
      v1::Stages stages;
      stages.set_waited(message.waited_seconds());
      stages.set_waited_for(loading_.empty() ? "loads of older versions"
                                             : JoinSome(loading_));
      coordinator_.statistics().NoteStages(version.run(), version.number(),
                                           stages);
    }
    if (number_ == 0) {
      coordinator_.statistics().CatchUp(response.committed().run(), deadline);
    }
    return absl::OkStatus();
  }

  Coordinator& coordinator_;
  const Cluster::HangUp hang_up_;
  Cluster::Tether sidecar_;
  std::string run_;
  uint32_t number_ = 0;
  std::unique_ptr<Coordinator::Rank> rank_;
  std::shared_ptr<const Layout> layout_;
  std::shared_ptr<const Placed> placed_;  // As the sidecar was last told.
  bool sending_ = false;
  std::vector<std::string> loading_;  // Who may hold this step up.
  std::string sample_;  // The parts that came ahead of the report.
};

}  // namespace

std::unique_ptr<RankDialogue> MakeRankSession(Coordinator& coordinator,
                                              Cluster::HangUp hang_up) {
  return std::make_unique<RankSession>(coordinator, std::move(hang_up));
}

}  // namespace unstick
