// What the metrics are made from, read from the coordinator.
#ifndef UNSTICK_BRIDGE_WEB_SNAPSHOT_H_
#define UNSTICK_BRIDGE_WEB_SNAPSHOT_H_

#include <cstddef>
#include <vector>

#include "bridge/coordinator/channel.h"
#include "unstick/v1/stats.pb.h"

namespace unstick::web {

struct RunSnapshot {
  v1::RunStatus status;
  v1::GetStatsResponse recent;  // Its last few versions, oldest first.
};

struct Snapshot {
  std::vector<RunSnapshot> runs;  // Those that committed last.
  size_t runs_left_out = 0;
  std::vector<v1::MemberStatus> members;
  v1::GetAlarmsResponse alarms;  // Of all runs.
};

absl::StatusOr<Snapshot> TakeSnapshot(CoordinatorChannel& channel);

}  // namespace unstick::web

#endif  // UNSTICK_BRIDGE_WEB_SNAPSHOT_H_
