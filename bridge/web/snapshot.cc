#include "bridge/web/snapshot.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "bridge/web/history.h"

namespace unstick::web {
namespace {

constexpr size_t kMostRuns = 32;

std::pair<int64_t, int32_t> LastCommit(const RunSnapshot& run) {
  const auto& time = run.status.current().commit_time();
  return {time.seconds(), time.nanos()};
}

}  // namespace

absl::StatusOr<Snapshot> TakeSnapshot(CoordinatorChannel& channel) {
  Snapshot snapshot;
  v1::GetStatusResponse status;
  RETURN_IF_ERROR(channel.GetStatus({}, status));
  RETURN_IF_ERROR(channel.stats().GetAlarms({}, snapshot.alarms));
  snapshot.members.assign(status.members().begin(), status.members().end());
  for (v1::RunStatus& run : *status.mutable_runs())
    snapshot.runs.push_back({std::move(run), {}});
  if (snapshot.runs.size() > kMostRuns) {
    std::ranges::sort(snapshot.runs, std::greater(), LastCommit);
    snapshot.runs_left_out = snapshot.runs.size() - kMostRuns;
    snapshot.runs.resize(kMostRuns);
  }
  for (RunSnapshot& run : snapshot.runs) {
    if (!run.status.has_current()) continue;
    // One run's damaged figures must not hide every alarm.
    auto recent =
        ReadHistory(channel.stats(), run.status.name(), kRecentVersions);
    if (recent.ok()) run.recent = *std::move(recent);
  }
  return snapshot;
}

}  // namespace unstick::web
