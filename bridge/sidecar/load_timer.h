// Divides a load's time among its stages, summed over its parts. It reads no
// clock.
#ifndef UNSTICK_BRIDGE_SIDECAR_LOAD_TIMER_H_
#define UNSTICK_BRIDGE_SIDECAR_LOAD_TIMER_H_

#include <algorithm>

#include "base/wait.h"
#include "unstick/v1/control.pb.h"

namespace unstick {

class LoadTimer {
 public:
  void Clear() { stages_.Clear(); }
  void NoteOffer(Clock::time_point now) { offered_ = now; }
  Clock::time_point offered() const { return offered_; }

  // Of the time from the offer to `acknowledged`, the sidecar waited
  // `transfer_seconds` for others, and the subscriber says that its digests
  // took `verify_seconds`. By `checked` the sidecar had compared them.
  void NoteAcknowledge(double transfer_seconds, double verify_seconds,
                       Clock::time_point acknowledged,
                       Clock::time_point checked) {
    const double all = Seconds(acknowledged - offered_).count();
    const double transfer = std::min(transfer_seconds, all);
    const double digests = std::min(verify_seconds, all - transfer);
    stages_.set_transfer(stages_.transfer() + transfer);
    stages_.set_load(stages_.load() + (all - transfer - digests));
    if (verify_seconds > 0) {
      stages_.set_verify(stages_.verify() + digests +
                         Seconds(checked - acknowledged).count());
    }
  }

  const v1::Stages& stages() const { return stages_; }

 private:
  Clock::time_point offered_;
  v1::Stages stages_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_LOAD_TIMER_H_
