// Which stored statistics go with a deleted run, and with old versions.
#ifndef UNSTICK_BRIDGE_STATS_RETENTION_H_
#define UNSTICK_BRIDGE_STATS_RETENTION_H_

#include <cstdint>
#include <string>

#include "bridge/stats/records.h"
#include "bridge/stats/settings.h"

namespace unstick {

// A failure of either is logged, and the next call makes up for it.
void EraseRun(Records& records, const std::string& run);
// Spares the base, and the few more that the alarms look back on.
void EraseBefore(Records& records, const std::string& run, uint64_t version,
                 const AlarmLimits& limits);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_RETENTION_H_
