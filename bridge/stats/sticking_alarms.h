// The alarms on the masters and their updates, as a pure function of the
// totals.
#ifndef UNSTICK_BRIDGE_STATS_STICKING_ALARMS_H_
#define UNSTICK_BRIDGE_STATS_STICKING_ALARMS_H_

#include <span>

#include "bridge/stats/settings.h"
#include "unstick/v1/sticking_records.pb.h"

namespace unstick {

// `latest` is newest first, and reaches back limits.versions + 1 if it can.
void AddStickingAlarms(const v1::Version& current,
                       std::span<const v1::TotalsRecord> latest,
                       const AlarmLimits& limits,
                       v1::GetAlarmsResponse& response);

// For `base`, whose masters did not continue the run. It stands for a while.
void AddNewBaseNote(const v1::Version& current, uint64_t base,
                    v1::GetAlarmsResponse& response);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_STICKING_ALARMS_H_
