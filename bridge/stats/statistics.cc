#include "bridge/stats/statistics.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>
#include <utility>

#include "base/mutex.h"
#include "bridge/stats/backlog.h"
#include "bridge/stats/mismatch_recorder.h"
#include "bridge/stats/retention.h"
#include "bridge/stats/sticking_alarms.h"
#include "bridge/stats/sticking_recorder.h"

namespace unstick {
namespace {

constexpr int kMostWaiting = 3;

void KeepLongest(const v1::Stages& more, v1::Stages& stages) {
  if (more.has_waited() && more.waited() >= stages.waited()) {
    stages.set_waited_for(more.waited_for());
  }
  const auto& reflection = *v1::Stages::GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  reflection.ListFields(more, &fields);
  for (const auto* field : fields) {
    if (field->number() == v1::Stages::kWaitedForFieldNumber) continue;
    reflection.SetDouble(&stages, field,
                         std::max(reflection.GetDouble(stages, field),
                                  reflection.GetDouble(more, field)));
  }
}

void DropHistograms(v1::VersionStats& stats) {
  const auto drop = [](v1::Sticking& figures) {
    figures.clear_update_size();
    figures.clear_binades();
  };
  drop(*stats.mutable_model());
  for (auto* parts : {stats.mutable_layers(), stats.mutable_tensors()}) {
    for (v1::Part& part : *parts) drop(*part.mutable_sticking());
  }
  for (v1::Mismatch& mismatch : *stats.mutable_mismatch()) {
    mismatch.clear_sequence_log_ratio();
  }
}

v1::Alarm Failing(const std::string& run, const absl::Status& outcome) {
  v1::Alarm alarm;
  alarm.set_kind(v1::ALARM_KIND_STATISTICS_FAILING);
  alarm.set_run(run);
  alarm.set_seen(fmt::format("The last version has no figures: {}.",
                             Printable(MessageOf(outcome))));
  alarm.set_cause(
      "The file of statistics cannot be written, or is damaged. The weights "
      "are not affected, but alarms on them may be missing or out of date.");
  alarm.set_fix(
      "Make room on the state directory's disk. If statistics.sqlite is "
      "damaged, stop the coordinator and remove it.");
  return alarm;
}

class StoredStatistics final : public Statistics {
 public:
  StoredStatistics(std::unique_ptr<Records> records,
                   const StatsSettings& settings)
      : settings_(settings),
        records_(std::move(records)),
        sticking_(*records_, settings.sample_every),
        mismatch_(*records_) {}

  const StatsSettings& settings() const override { return settings_; }

  void NoteCommit(ObservedVersion observed) override {
    const MutexLock lock(mutex_);
    Run& run = runs_[observed.version.run()];
    const bool may_be_base =
        std::exchange(run.definition, observed.plan->definition) !=
            observed.plan->definition ||
        observed.afresh ||
        MayBeAnotherTraining(observed.version, run.epoch, run.step);
    run.epoch = observed.version.epoch();
    run.step = observed.version.step();
    if (run.waiting >= kMostWaiting && !may_be_base) {
      spdlog::warn(
          "run {}: version {} gets only the exact figures, since the sums are "
          "behind: raise --sample-every",
          Quoted(observed.version.run()), observed.version.number());
      return;
    }
    ++run.waiting;
    const uint64_t task =
        backlog_.Post([this, observed = std::move(observed)]() mutable {
          Take(std::move(observed));
        });
    const uint64_t earlier = std::exchange(run.last_task, task);
    run.awaited = may_be_base ? task : earlier;
  }

  void CatchUp(const std::string& run, Clock::time_point deadline) override {
    uint64_t task = 0;
    {
      const MutexLock lock(mutex_);
      task = runs_[run].awaited;
    }
    backlog_.Await(task, deadline);
  }

  void NoteStages(const std::string& run, uint64_t version,
                  const v1::Stages& stages) override {
    const MutexLock lock(mutex_);
    if (stages_.empty()) backlog_.Post([this] { StoreStages(); });
    KeepLongest(stages, stages_[{run, version}]);
  }

  absl::StatusOr<v1::ReportMismatchResponse> AddMismatch(
      const v1::Version& current,
      const v1::ReportMismatchRequest& report) override {
    return mismatch_.Add(current.run(), current.number(), report);
  }

  void ForgetRun(const std::string& run) override {
    backlog_.Post([this, run] {
      sticking_.Forget(run);
      EraseRun(*records_, run);
      const MutexLock lock(mutex_);
      if (runs_[run].waiting == 0) runs_.erase(run);
    });
  }

  void ForgetBefore(const std::string& run, uint64_t version) override {
    backlog_.Post([this, run, version] {
      EraseBefore(*records_, run, version, settings_.limits);
    });
  }

  absl::StatusOr<v1::VersionStats> Read(
      const v1::Version& version, const v1::GetStatsRequest& request) override {
    backlog_.Await();
    v1::VersionStats stats;
    *stats.mutable_version() = version;
    RETURN_IF_ERROR(sticking_.Read(request.detail(), request.worst(), stats));
    v1::Stages& stages = *stats.mutable_stages();
    RETURN_IF_ERROR(
        records_
            ->Read(version.run(), RecordKind::kStages, version.number(), stages)
            .status());
    stages.set_ingest(version.ingest_seconds());
    stages.set_round(version.round_seconds());
    ASSIGN_OR_RETURN(const std::vector<v1::Mismatch> mismatch,
                     mismatch_.Read(version.run(), version.number()));
    stats.mutable_mismatch()->Assign(mismatch.begin(), mismatch.end());
    if (request.brief()) DropHistograms(stats);
    return stats;
  }

  void AddAlarms(const v1::Version& current,
                 v1::GetAlarmsResponse& response) override {
    backlog_.Await();
    absl::Status outcome = AddStoredAlarms(current, response);
    const MutexLock lock(mutex_);
    outcome.Update(runs_[current.run()].outcome);
    if (!outcome.ok()) *response.add_alarms() = Failing(current.run(), outcome);
  }

 private:
  struct Run {
    std::shared_ptr<const Definition> definition;
    uint64_t epoch = 0;
    uint64_t step = 0;
    uint64_t last_task = 0;
    uint64_t awaited = 0;
    int waiting = 0;       // Versions in the backlog.
    absl::Status outcome;  // Of its last version.
  };

  void Take(ObservedVersion observed) {
    const std::string run = observed.version.run();
    const bool afresh = observed.afresh;
    const absl::StatusOr<bool> unrelated = sticking_.Take(std::move(observed));
    absl::Status outcome = unrelated.status();
    if (afresh || unrelated.value_or(false)) {
      outcome.Update(mismatch_.ForgetRecent(run));
    }
    NoteOutcome(run, outcome);
    const MutexLock lock(mutex_);
    --runs_[run].waiting;
  }

  absl::Status AddStoredAlarms(const v1::Version& current,
                               v1::GetAlarmsResponse& response) {
    const AlarmLimits& limits = settings_.limits;
    ASSIGN_OR_RETURN(const std::vector<v1::TotalsRecord> latest,
                     sticking_.Latest(current.run(), limits.versions + 1));
    AddStickingAlarms(current, latest, limits, response);
    const uint64_t base = latest.empty() ? 0 : latest[0].base_version();
    ASSIGN_OR_RETURN(const bool unrelated,
                     sticking_.WasUnrelated(current.run(), base));
    if (unrelated) AddNewBaseNote(current, base, response);
    return mismatch_.AddAlarms(current, base, limits, response);
  }

  void NoteOutcome(const std::string& run, const absl::Status& outcome) {
    const MutexLock lock(mutex_);
    if (std::exchange(runs_[run].outcome, outcome) != outcome &&
        !outcome.ok()) {
      spdlog::warn("run {}: no statistics: {}", Quoted(run),
                   MessageOf(outcome));
    }
  }

  void StoreStages() {
    decltype(stages_) noted;
    {
      const MutexLock lock(mutex_);
      noted.swap(stages_);
    }
    for (const auto& [key, more] : noted) {
      const auto& [run, version] = key;
      v1::Stages stages;
      absl::Status status =
          records_->Read(run, RecordKind::kStages, version, stages).status();
      KeepLongest(more, stages);
      status.Update(records_->Put(run, RecordKind::kStages, version,
                                  stages.SerializeAsString()));
      if (!status.ok()) NoteOutcome(run, status);
    }
  }

  const StatsSettings settings_;
  const std::unique_ptr<Records> records_;
  StickingRecorder sticking_;
  MismatchRecorder mismatch_;

  Mutex mutex_;
  std::map<std::string, Run> runs_ ABSL_GUARDED_BY(mutex_);
  std::map<std::pair<std::string, uint64_t>, v1::Stages> stages_
      ABSL_GUARDED_BY(mutex_);  // Unstored.
  Backlog backlog_;             // Last, since its tasks use the rest.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Statistics>> Statistics::Open(
    const std::filesystem::path& directory, const std::string& ledger_id,
    const StatsSettings& settings) {
  ASSIGN_OR_RETURN(auto records, Records::Open(directory, ledger_id));
  return std::make_unique<StoredStatistics>(std::move(records), settings);
}

}  // namespace unstick
