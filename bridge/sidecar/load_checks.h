// Judges what a subscriber says that it holds. It does no I/O.
#ifndef UNSTICK_BRIDGE_SIDECAR_LOAD_CHECKS_H_
#define UNSTICK_BRIDGE_SIDECAR_LOAD_CHECKS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "bridge/sidecar/slices.h"
#include "unstick/v1/control.pb.h"
#include "unstick/v1/weights.pb.h"

namespace unstick {

// For each slice, whether its digest is wrong. Empty if the load is unverified.
absl::StatusOr<std::vector<bool>> WrongSlices(
    const v1::Acknowledge& acknowledge, const Slices& slices);

// `last_part` is the version of the session's last part, 0 if that failed, and
// nothing if it has had no load.
absl::Status CheckLoadReport(const v1::LoadReport& report,
                             std::optional<uint64_t> last_part);

// Has the status say what a report that has been checked says.
void ShowLoadReport(const v1::LoadReport& report, v1::SubscriberStatus& status);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_LOAD_CHECKS_H_
