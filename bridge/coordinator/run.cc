#include "bridge/coordinator/run.h"

#include <google/protobuf/util/time_util.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "model/verdict.h"
#include "proto/convert.h"

namespace unstick {
namespace {

using State = Seat::State;

// All of a version's record but its run, its number and its times.
v1::Version RecordOfDraft(const Launch& launch, const Accepted& accepted) {
  const Draft& draft = *launch.draft();
  v1::Version version = RecordOf(*draft.plan->definition, draft.step, accepted);
  version.set_epoch(draft.epoch);
  version.set_world_size(launch.world_size());
  version.mutable_counts()->set_changed(accepted.total.changed);
  for (const auto& [rank, seat] : launch.seats()) {
    if (!seat->report.compared) version.mutable_counts()->clear_changed();
    version.set_round_seconds(
        std::max(version.round_seconds(), seat->report.round_seconds));
  }
  return version;
}

}  // namespace

v1::RunStatus RunState::Describe() const {
  v1::RunStatus status;
  status.set_name(record_.name);
  if (record_.current.number() > 0) *status.mutable_current() = record_.current;
  status.set_epoch(record_.epoch);
  for (const auto& launch : launches_) {
    *status.add_launches() = launch->Describe();
  }
  status.set_last_refusal(last_refusal_);
  return status;
}

absl::Status RunState::ShutOutError() const {
  return ShutOut(
      "this publisher is shut out: a newer launch has taken over run {} "
      "(epoch {})",
      Quoted(record_.name), record_.epoch);
}

absl::StatusOr<std::shared_ptr<Launch>> RunState::LaunchFor(
    const Joiner& joiner) {
  auto fresh = std::make_shared<Launch>(joiner.launch, joiner.world_size);
  if (joiner.resumed_epoch == 0) {
    const auto newest = std::find_if(
        launches_.rbegin(), launches_.rend(), [&](const auto& launch) {
          return launch->name() == joiner.launch &&
                 launch->world_size() == joiner.world_size;
        });
    if (newest != launches_.rend() && (*newest)->epoch() == 0 &&
        !(*newest)->seats().contains(joiner.rank)) {
      return *newest;
    }
    return launches_.emplace_back(std::move(fresh));
  }
  if (joiner.resumed_epoch != record_.epoch) return ShutOutError();
  // Only the oldest launch can have an epoch: it shut out those before it.
  if (launches_.empty() || launches_.front()->epoch() == 0) {
    fresh->set_epoch(record_.epoch);
    launches_.insert(launches_.begin(), std::move(fresh));
  }
  if (launches_.front()->world_size() != joiner.world_size) {
    return Invalid("epoch {} has {}, not {}", record_.epoch,
                   Counted(launches_.front()->world_size(), "rank"),
                   joiner.world_size);
  }
  return launches_.front();
}

absl::StatusOr<Place> RunState::Join(Joiner joiner) {
  ASSIGN_OR_RETURN(std::shared_ptr<Launch> launch, LaunchFor(joiner));
  auto seat = std::make_shared<Seat>();
  seat->rank = joiner.rank;
  seat->settings = std::move(joiner.settings);
  // A rank may be back before we have noticed that its connection broke.
  const auto earlier = launch->seats().find(joiner.rank);
  if (earlier != launch->seats().end() &&
      earlier->second->state != State::kGone) {
    const absl::Status reason = Refused("rank {} connected again", joiner.rank);
    RefuseDraft(*launch, reason);
    earlier->second->state = State::kGone;
    earlier->second->draft = reason;
  }
  launch->Add(seat);
  return Place{std::move(launch), std::move(seat)};
}

void RunState::Leave(const Place& place) {
  if (place.seat->state == State::kSending ||
      place.seat->state == State::kReported) {
    RefuseDraft(*place.launch,
                Refused("rank {} disconnected midway", place.seat->rank));
  }
  place.seat->state = State::kGone;
  if (!place.launch->HasConnectedRanks()) std::erase(launches_, place.launch);
  if (launches_.empty()) holder_.Unreserve(record_.name);
}

void RunState::Arrive(const Place& place, Arrival arrival) {
  Launch& launch = *place.launch;
  Seat& seat = *place.seat;
  if (seat.state == State::kGone ||
      std::count(launches_.begin(), launches_.end(), place.launch) == 0) {
    seat.draft = ShutOutError();
    return;
  }
  seat.state = State::kArrived;
  seat.arrival = std::move(arrival);
  if (launch.AllAre(State::kArrived)) launch.TurnAwayLatecomers();
  if (!launch.AllAre(State::kArrived)) return;
  if (const absl::Status status = OpenDraft(launch, seat.arrival.step);
      !status.ok()) {
    launch.RefuseArrivals(NoteRefusal(seat.arrival.step, status));
  }
}

absl::Status RunState::OpenDraft(Launch& launch, uint64_t step) {
  ASSIGN_OR_RETURN(std::shared_ptr<const Plan> plan,
                   launch.PlanStep(record_.definition));
  RETURN_IF_ERROR(holder_.Reserve(record_.name, plan->definition->manifest,
                                  launch.world_size()));
  if (launch.epoch() == 0) RETURN_IF_ERROR(BeginEpoch(launch));
  holder_.OpenDraft(record_.name, ++drafts_, plan->definition);
  draft_opened_ = Clock::now();
  launch.Open({drafts_, step, launch.epoch(), std::move(plan)});
  return absl::OkStatus();
}

absl::Status RunState::BeginEpoch(Launch& launch) {
  RETURN_IF_ERROR(ledger_.WriteEpoch(record_.name, record_.epoch + 1));
  launch.set_epoch(++record_.epoch);
  spdlog::info("run {}: epoch {} begins, with {}", Quoted(record_.name),
               record_.epoch, Counted(launch.world_size(), "rank"));
  while (launches_.front().get() != &launch) {
    RefuseDraft(*launches_.front(), ShutOutError());
    launches_.front()->RefuseArrivals(ShutOutError());
    launches_.erase(launches_.begin());
  }
  return absl::OkStatus();
}

void RunState::TakeReport(const Place& place, Report report) {
  Launch& launch = *place.launch;
  Seat& seat = *place.seat;
  if (seat.state != State::kSending) return;  // Refused meanwhile.
  if (!report.error.ok()) {
    return RefuseDraft(
        launch, WithContext(fmt::format("rank {}", seat.rank), report.error));
  }
  seat.state = State::kReported;
  seat.report = std::move(report);
  if (!launch.AllAre(State::kReported)) return;
  const absl::StatusOr<v1::Version> version = Commit(launch);
  if (!version.ok()) return RefuseDraft(launch, version.status());
  last_refusal_.clear();
  launch.Close(version);
}

absl::StatusOr<v1::Version> RunState::Commit(const Launch& launch) {
  const Plan& plan = *launch.draft()->plan;
  std::vector<std::vector<Tally>> tallies;
  for (const auto& [rank, seat] : launch.seats()) {
    tallies.push_back(std::move(seat->report.tallies));
  }
  ASSIGN_OR_RETURN(Accepted accepted, Judge(plan, tallies));
  v1::Version version = RecordOfDraft(launch, accepted);

  const bool same_definition = record_.definition == plan.definition ||
                               (record_.definition != nullptr &&
                                *record_.definition == *plan.definition);
  const bool repeated = same_definition &&
                        version.step() == record_.current.step() &&
                        version.digest() == record_.current.digest();
  if (!repeated) {
    version.set_run(record_.name);
    version.set_number(record_.current.number() + 1);
    version.set_ingest_seconds(SecondsSince(draft_opened_));
    *version.mutable_commit_time() =
        google::protobuf::util::TimeUtil::GetCurrentTime();
    RETURN_IF_ERROR(ledger_.WriteVersion(
        version, same_definition ? nullptr : plan.definition.get()));
    record_.current = std::move(version);
  }
  record_.definition = plan.definition;
  if (holder_.Holds(record_.name, record_.current.number())) {
    holder_.DiscardDraft(record_.name);
  } else {
    holder_.InstallDraft(record_.current, std::move(accepted.tensor_digests));
  }
  spdlog::info("run {}: step {} is version {}{}", Quoted(record_.name),
               record_.current.step(), record_.current.number(),
               repeated ? " again" : "");
  return record_.current;
}

void RunState::TimeOut(const Place& place, double seconds) {
  Launch& launch = *place.launch;
  const absl::Status reason =
      TimedOut("waited {} s for {} of {}", seconds, launch.DescribeAwaited(),
               Counted(launch.world_size(), "rank"));
  if (launch.draft() != nullptr) return RefuseDraft(launch, reason);
  const uint64_t step = place.seat->arrival.step;
  launch.GiveUpOnArrivals(step, NoteRefusal(step, reason));
}

void RunState::RefuseDraft(Launch& launch, const absl::Status& reason) {
  if (launch.draft() == nullptr) return;
  holder_.DiscardDraft(record_.name);
  launch.Close(NoteRefusal(launch.draft()->step, reason));
}

absl::Status RunState::NoteRefusal(uint64_t step, const absl::Status& reason) {
  absl::Status refusal =
      WithContext(fmt::format("step {} was refused", step), reason);
  last_refusal_ = Printable(MessageOf(refusal));
  spdlog::warn("run {}: {}", Quoted(record_.name), last_refusal_);
  return refusal;
}

}  // namespace unstick
