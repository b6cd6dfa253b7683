#include "bridge/stats/retention.h"

#include <spdlog/spdlog.h>

#include <algorithm>

namespace unstick {
namespace {

void WarnIfLeft(const std::string& run, const absl::Status& outcome) {
  if (outcome.ok()) return;
  spdlog::warn("run {}: old statistics are left: {}", Quoted(run),
               MessageOf(outcome));
}

}  // namespace

void EraseRun(Records& records, const std::string& run) {
  WarnIfLeft(run, records.EraseAll(run));
}

void EraseBefore(Records& records, const std::string& run, uint64_t version,
                 const AlarmLimits& limits) {
  const uint64_t last = version - std::min(version, limits.versions + 1);
  WarnIfLeft(run, records.Transact([&](Records& within) -> absl::Status {
    for (const RecordKind kind : {RecordKind::kTotals, RecordKind::kTensors,
                                  RecordKind::kStages, RecordKind::kMismatch}) {
      RETURN_IF_ERROR(within.Erase(run, kind, 1, last));
    }
    return absl::OkStatus();
  }));
}

}  // namespace unstick
