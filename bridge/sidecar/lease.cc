#include "bridge/sidecar/lease.h"

namespace unstick {

absl::Status Lease::Check() const {
  if (Clock::now() < end) return absl::OkStatus();
  return TimedOut("the load of version {} outlived its lease of {} s",
                  record.number(), seconds);
}

}  // namespace unstick
