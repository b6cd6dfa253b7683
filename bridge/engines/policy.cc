#include "bridge/engines/policy.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/text.h"

namespace unstick {

std::string Revise(Belief& belief, const EngineReading& reading) {
  const bool was_away = std::exchange(belief.away, false);
  belief.last = reading;
  belief.loaded |= belief.held > 0;
  if (reading.asleep) {
    belief.stray_pause = false;  // The pause is now its owner's.
    belief.unfit |= belief.loaded && !reading.keeps_weights;
    return std::exchange(belief.held, 0) > 0 ? "it has gone to sleep" : "";
  }
  if (belief.held == 0) return "";
  std::string loss;
  if (!reading.label) {
    if (was_away) loss = "it may have restarted";
  } else if (*reading.label != std::to_string(belief.held)) {
    loss = fmt::format(
        "it calls its weights {} and not '{}', so it has restarted or been "
        "given others",
        Quoted(*reading.label), belief.held);
  }
  if (!loss.empty()) {
    belief.held = 0;
    belief.unfit = true;
  }
  return loss;
}

Belief AfterFailedPause(Belief before, bool connection_lost) {
  // One that was paused may have been left half loaded by an earlier
  // coordinator.
  before.stray_pause |= !before.unfit && !before.last.paused;
  before.away = connection_lost;
  return before;
}

double SecondsToServe(double paused_seconds, double share) {
  constexpr double kLongest = 30 * 24 * 3600;  // The clock must not overflow.
  return std::min(kLongest, paused_seconds * share / (1 - share));
}

bool IsSpaced(const Belief& belief, const Outlook& outlook) {
  return belief.held > 0 && !belief.unfit && !outlook.share_served &&
         outlook.awaited <= belief.held;
}

Action NextAction(const Belief& belief, const Outlook& outlook) {
  if (belief.away || belief.last.asleep) return Action::kRest;
  if (belief.unfit && !belief.last.paused) return Action::kPause;
  if (belief.stray_pause && belief.last.paused && !belief.unfit) {
    return Action::kResume;
  }
  if (outlook.available > belief.held && outlook.retry_due &&
      !IsSpaced(belief, outlook)) {
    return Action::kUpdate;
  }
  if (belief.held == 0) return Action::kRest;
  // A pause that is not ours may be the start of a sleep.
  return outlook.audit_due && !belief.last.paused ? Action::kAudit
                                                  : Action::kSpotCheck;
}

double SecondsBeforeRetry(int failures) {
  return std::min(30.0, std::ldexp(0.25, std::min(failures, 10)));
}

bool MayTakeTurn(const Replica& me, std::span<const Replica> others,
                 double patience) {
  if (!me.answers) return true;
  const auto any = [&](const auto& test) {
    return std::any_of(others.begin(), others.end(), test);
  };
  if (any([&](const Replica& other) {
        return other.has_turn ||
               (other.wants_turn && other.answers && other.held < me.held);
      })) {
    return false;
  }
  return any([](const Replica& other) { return other.answers; }) ||
         !any([&](const Replica& other) {
           return other.seconds_down < patience;
         });
}

}  // namespace unstick
