#include "bridge/stats/sticking_recorder.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "bridge/stats/history.h"
#include "proto/convert.h"

namespace unstick {
namespace {

constexpr size_t kBasePart = 1 << 22;  // Masters in one record.
// Runs whose samples stay in memory. Any other reads its base again.
constexpr size_t kMostFollowed = 32;

// All that the ledger alone can tell.
v1::Sticking ExactFigures(const v1::Counts& counts) {
  TensorSums sums;
  sums.weights = counts.rounded();
  sums.on_grid = counts.on_grid();
  sums.saturated = counts.saturated();
  if (counts.has_changed()) sums.changed = counts.changed();
  StickingTotal total;
  total.Add(sums);
  return total.Figures();
}

absl::Status StoreBase(Records& records, const v1::Version& version,
                       const Tracker& tracker, std::span<const float> masters) {
  const std::string& run = version.run();
  v1::BaseRecord base;
  base.set_fingerprint(tracker.fingerprint());
  base.set_version(version.number());
  base.set_step(version.step());
  RETURN_IF_ERROR(records.Erase(run, RecordKind::kBase, 0, UINT64_MAX));
  if (masters.empty()) return absl::OkStatus();
  while (!masters.empty()) {
    const auto part = masters.first(std::min(masters.size(), kBasePart));
    masters = masters.subspan(part.size());
    base.set_parts(base.parts() + 1);
    RETURN_IF_ERROR(records.Put(
        run, RecordKind::kBase, base.parts(),
        {reinterpret_cast<const char*>(part.data()), part.size_bytes()}));
  }
  return records.Put(run, RecordKind::kBase, 0, base.SerializeAsString());
}

absl::Status StoreFigures(Records& records, const v1::Version& version,
                          const Summed& summed) {
  const std::string& run = version.run();
  const uint64_t current = version.number();
  // A step that is published again keeps the figures that it has.
  ASSIGN_OR_RETURN(const auto known,
                   records.Get(run, RecordKind::kTotals, current));
  if (known) return absl::OkStatus();
  RETURN_IF_ERROR(records.Put(run, RecordKind::kTotals, current,
                              summed.totals.SerializeAsString()));
  ASSIGN_OR_RETURN(const std::vector<uint64_t> detailed,
                   records.Newest(run, RecordKind::kTensors, UINT64_MAX));
  for (const uint64_t old : detailed) {
    if (KeepsDetail(old, current, summed.detail.tensors())) continue;
    RETURN_IF_ERROR(records.Erase(run, RecordKind::kTensors, old, old));
  }
  return records.Put(run, RecordKind::kTensors, current, summed.detail.bytes());
}

}  // namespace

StickingRecorder::RunRecord& StickingRecorder::RecordOf(
    const ObservedVersion& observed) {
  RunRecord& run = runs_[observed.version.run()];
  run.last_turn = ++turns_;
  if (runs_.size() > kMostFollowed) {
    runs_.erase(std::ranges::min_element(
        runs_, {}, [](const auto& one) { return one.second.last_turn; }));
  }
  const std::shared_ptr<const Definition>& definition =
      observed.plan->definition;
  if (run.definition == definition && !observed.afresh) return run;
  run.definition = definition;
  auto tracker = std::make_unique<Tracker>(definition, sample_every_);
  // New aliases or files change nothing here.
  if (run.tracker == nullptr || observed.afresh ||
      run.tracker->fingerprint() != tracker->fingerprint()) {
    run.tracker = std::move(tracker);
    run.has_base = false;
  }
  return run;
}

absl::StatusOr<bool> StickingRecorder::LoadBase(const std::string& run,
                                                Tracker& tracker) {
  v1::BaseRecord base;
  ASSIGN_OR_RETURN(const bool found,
                   records_.Read(run, RecordKind::kBase, 0, base));
  if (!found || tracker.size() == 0) return false;
  if (base.fingerprint() != tracker.fingerprint()) {
    spdlog::warn(
        "run {}: its definition or --sample-every is not that of version {}, "
        "so the statistics take a new base",
        Quoted(run), base.version());
    return false;
  }
  std::string bytes;
  for (uint64_t part = 1; part <= base.parts(); ++part) {
    ASSIGN_OR_RETURN(const auto stored,
                     records_.Get(run, RecordKind::kBase, part));
    bytes += stored.value_or("");
  }
  ASSIGN_OR_RETURN(std::vector<float> masters,
                   FromBytes<float>(bytes, tracker.size(), "the base sample"));
  tracker.SetBase(base.version(), base.step(), std::move(masters));
  // Whatever has moved since then did so off the grid.
  ASSIGN_OR_RETURN(const auto last, Latest(run, 1));
  if (!last.empty() && last[0].grid().tensors() == 0) tracker.DropAnchors();
  return true;
}

absl::StatusOr<bool> StickingRecorder::AreUnrelated(
    const v1::Version& version, const Tracker& tracker,
    std::span<const float> masters) {
  ASSIGN_OR_RETURN(const std::vector<uint64_t> newest,
                   records_.Newest(version.run(), RecordKind::kTotals, 1));
  // A step that is published again has been judged.
  if (newest.empty() || newest[0] >= version.number()) return false;
  v1::TotalsRecord totals;
  // With a damaged record the pace is unknown, which is no reason to stop.
  records_.Read(version.run(), RecordKind::kTotals, newest[0], totals)
      .IgnoreError();
  const v1::Course& last = totals.course();
  return MayBeAnotherTraining(version, last.epoch(), last.step()) &&
         !tracker.IsContinuedBy(last, version.step(), masters);
}

absl::StatusOr<bool> StickingRecorder::WasUnrelated(const std::string& run,
                                                    uint64_t version) {
  v1::TotalsRecord totals;
  RETURN_IF_ERROR(
      records_.Read(run, RecordKind::kTotals, version, totals).status());
  return totals.unrelated();
}

absl::StatusOr<bool> StickingRecorder::Take(ObservedVersion observed) {
  const v1::Version& version = observed.version;
  RunRecord& run = RecordOf(observed);
  Tracker& tracker = *run.tracker;
  ASSIGN_OR_RETURN(std::vector<float> masters, tracker.Merge(observed));
  observed.ranks.clear();
  if (!run.has_base && !observed.afresh) {
    ASSIGN_OR_RETURN(run.has_base, LoadBase(version.run(), tracker));
  }
  bool unrelated = false;
  if (run.has_base) {
    ASSIGN_OR_RETURN(unrelated, AreUnrelated(version, tracker, masters));
  }
  if (!run.has_base || unrelated) {
    // With the sample turned off, a stored base waits for its return.
    if (!masters.empty() || observed.afresh) {
      RETURN_IF_ERROR(records_.Transact([&](Records& records) {
        return StoreBase(records, version, tracker, masters);
      }));
    }
    tracker.SetBase(version.number(), version.step(), masters);
    run.has_base = true;
  }
  Summed summed = tracker.Advance(observed, std::move(masters));
  summed.totals.set_unrelated(unrelated);
  RETURN_IF_ERROR(records_.Transact([&](Records& records) {
    return StoreFigures(records, version, summed);
  }));
  return unrelated;
}

absl::Status StickingRecorder::Read(v1::Detail detail, size_t worst,
                                    v1::VersionStats& stats) {
  const std::string& run = stats.version().run();
  const uint64_t number = stats.version().number();
  v1::TotalsRecord totals;
  ASSIGN_OR_RETURN(const bool found,
                   records_.Read(run, RecordKind::kTotals, number, totals));
  stats.set_base_version(totals.base_version());
  stats.set_sample_every(totals.sample_every());
  *stats.mutable_model() =
      found ? totals.model() : ExactFigures(stats.version().counts());
  if (detail == v1::DETAIL_UNSPECIFIED) return absl::OkStatus();

  v1::TensorsRecord record;
  ASSIGN_OR_RETURN(const bool kept,
                   records_.Read(run, RecordKind::kTensors, number, record));
  stats.set_thinned(!kept);
  ASSIGN_OR_RETURN(const std::vector<NamedSums> tensors, FromRecord(record));
  const bool layers = detail == v1::DETAIL_LAYERS;
  for (v1::Part& part :
       layers ? ByLayer(tensors) : WorstTensors(tensors, worst)) {
    *(layers ? stats.add_layers() : stats.add_tensors()) = std::move(part);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<v1::TotalsRecord>> StickingRecorder::Latest(
    const std::string& run, uint64_t count) {
  ASSIGN_OR_RETURN(const std::vector<uint64_t> numbers,
                   records_.Newest(run, RecordKind::kTotals, count));
  std::vector<v1::TotalsRecord> latest(numbers.size());
  for (size_t i = 0; i < numbers.size(); ++i) {
    RETURN_IF_ERROR(
        records_.Read(run, RecordKind::kTotals, numbers[i], latest[i])
            .status());
  }
  return latest;
}

}  // namespace unstick
