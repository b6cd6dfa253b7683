// The alarms on who holds what, as a pure function of the status.
#ifndef UNSTICK_BRIDGE_STATS_SYNC_ALARMS_H_
#define UNSTICK_BRIDGE_STATS_SYNC_ALARMS_H_

#include "bridge/stats/settings.h"
#include "unstick/v1/control.pb.h"
#include "unstick/v1/stats.pb.h"

namespace unstick {

void AddSyncAlarms(const v1::RunStatus& run,
                   const google::protobuf::Timestamp& now,
                   const AlarmLimits& limits, v1::GetAlarmsResponse& response);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_SYNC_ALARMS_H_
