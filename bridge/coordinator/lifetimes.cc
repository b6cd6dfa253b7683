// How runs end: they fall idle, and they are deleted.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "bridge/coordinator/coordinator.h"
#include "bridge/fault_point.h"
#include "bridge/stats/statistics.h"

namespace unstick {

// For a client that has just closed. It is below the clients' grace.
constexpr double kLeavingSeconds = 2;

void Coordinator::TendUsage() {
  const std::map<std::string, uint32_t> followed = subscribers_.Connected();
  for (auto& [name, run] : runs_) {
    if (run.HasPublishers() || run.holdings().HasLeases() ||
        followed.contains(name)) {
      run.usage().Touch();
    }
    run.usage().Tend(idle_after_);
  }
}

void Coordinator::WatchDisks(const std::stop_token& stop) {
  Clock::time_point probe_due;
  std::string last;  // Each run gets its turn.
  for (bool more = false; SleepUnlessStopped(more ? 0 : 0.1, stop);) {
    {
      const MutexLock lock(mutex_);
      auto due = std::find_if(
          runs_.upper_bound(last), runs_.end(),
          [](auto& one) { return one.second.usage().TakeSurveyDue(); });
      more = due != runs_.end();
      last = more ? due->first : "";
    }
    if (more) CheckDisk(last);
    if (Clock::now() >= probe_due) {
      ledger_.file().Probe();
      probe_due = After(1);
    }
  }
}

DiskSurvey Coordinator::CheckDisk(const std::string& run,
                                  const Pinning& pinning) {
  const MutexLock lock(mutex_);
  if (CurrentNumber(run) == 0) return {};
  const RunRecord record = runs_.at(run).record();
  // Only their files were safe from being removed when the survey began.
  std::set<uint64_t> pinned;
  for (const auto& pin : runs_.at(run).holdings().retain().pins())
    pinned.insert(pin.label().number());
  DiskSurvey survey = mutex_.Unlocked(
      [&] { return SurveyDisks(cluster_, ledger_, record, pinning); });
  std::erase_if(
      pinned, [&](uint64_t number) { return !survey.whole.contains(number); });
  const auto same = runs_.find(run);
  if (same != runs_.end() &&
      same->second.record().incarnation == record.incarnation) {
    same->second.usage().NoteSurvey(record.current.number(), survey.whole);
    same->second.holdings().NoteOnDisk(pinned);
  }
  return survey;
}

v1::RunSummary Coordinator::SummaryOf(
    const RunState& run, const std::map<std::string, uint32_t>& subscribers) {
  const RunRecord& record = run.record();
  v1::RunSummary summary;
  summary.set_name(record.name);
  if (record.current.number() > 0)
    MarkHeld(*summary.mutable_current() = record.current);
  summary.set_publishers(run.ranks());
  if (subscribers.contains(record.name))
    summary.set_subscribers(subscribers.at(record.name));
  for (const auto& [number, definition] : record.pins)
    summary.add_pinned(number);
  return summary;
}

std::vector<v1::RunSummary> Coordinator::ListRuns() {
  const MutexLock lock(mutex_);
  const auto subscribers = subscribers_.Connected();
  std::vector<v1::RunSummary> runs;
  runs.reserve(runs_.size());
  for (const auto& [name, run] : runs_)
    runs.push_back(SummaryOf(run, subscribers));
  return runs;
}

absl::StatusOr<v1::RunSummary> Coordinator::DeleteRun(const std::string& run) {
  const MutexLock lock(mutex_);
  const auto is_free = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !runs_.contains(run) || (runs_.at(run).ranks() == 0 &&
                                    !runs_.at(run).holdings().HasLeases());
  };
  // The end of a lease wakes nobody, so this must be the wait that polls.
  mutex_.Await(
      After(kLeavingSeconds), [] { return false; }, is_free);
  RunState* state = AwaitTurn(run);
  if (state == nullptr) return NotFound("there is no run {}", Quoted(run));
  if (!is_free()) {
    return Refused("run {} cannot be deleted while {}", Quoted(run),
                   state->ranks() > 0
                       ? fmt::format("it has {}: stop the trainer first",
                                     Counted(state->ranks(), "publishing rank"))
                       : "it is being loaded: `unstick status` shows by whom");
  }
  v1::RunSummary summary = SummaryOf(*state, subscribers_.Connected());
  const uint64_t next =
      std::max(state->NewestEpoch(), state->record().incarnation + 1);

  auto taken = runs_.extract(run);
  deleting_.insert(run);
  std::vector<std::string> forgotten;
  absl::Status deleted = WriteUnlocked([&]() -> absl::Status {
    ASSIGN_OR_RETURN(forgotten, ledger_.DeleteRun(run, next));
    FaultPoint("coordinator.deleted");
    return absl::OkStatus();
  });
  deleting_.erase(run);
  if (!deleted.ok()) {
    runs_.insert(std::move(taken));
    return deleted;
  }
  cluster_.NoteDeletion(run, next, forgotten);
  statistics_.ForgetRun(run);
  subscribers_.ForgetRun(run);
  found_gone_.erase(run);
  spdlog::info("run {} has been deleted", Quoted(run));
  return summary;
}

}  // namespace unstick
