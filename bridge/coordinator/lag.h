// How far a subscriber or an engine is behind its run.
#ifndef UNSTICK_BRIDGE_COORDINATOR_LAG_H_
#define UNSTICK_BRIDGE_COORDINATOR_LAG_H_

#include <cstdint>

#include "base/wait.h"
#include "bridge/coordinator/ledger.h"

namespace unstick {

// Where the lag of a newcomer counts from. It owes only the current version.
inline uint64_t BeforeCurrent(uint64_t current) {
  return current > 0 ? current - 1 : 0;
}

// `from` is the last version that was taken. Its seconds count from the commit
// of the next, or from `since` if loading was not possible until then.
absl::StatusOr<v1::Lag> MeasureLag(Ledger& ledger, const v1::Version& current,
                                   uint64_t from, Clock::time_point since);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_LAG_H_
