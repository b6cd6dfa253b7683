// The alarms on the coordinator and the sidecars, which are of no single run,
// as a pure function of the status.
#ifndef UNSTICK_BRIDGE_STATS_SERVER_ALARMS_H_
#define UNSTICK_BRIDGE_STATS_SERVER_ALARMS_H_

#include "bridge/stats/settings.h"
#include "unstick/v1/control.pb.h"
#include "unstick/v1/stats.pb.h"

namespace unstick {

void AddServerAlarms(const v1::GetStatusResponse& status,
                     const google::protobuf::Timestamp& now,
                     const AlarmLimits& limits,
                     v1::GetAlarmsResponse& response);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_SERVER_ALARMS_H_
