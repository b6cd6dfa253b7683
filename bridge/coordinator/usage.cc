#include "bridge/coordinator/usage.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace unstick {

// Longer than the gaps between the signs of a run's use.
constexpr double kUnusedSeconds = 1;

void Usage::Touch() {
  used_ = Clock::now();
  surveyed_ = 0;
  if (!holdings_.retain().unused()) return;
  holdings_.SetUse(false, false, false);
  restorer_.Retry();  // Others may give way to it now.
}

void Usage::Tend(double idle_after) {
  const double quiet =
      used_ ? SecondsSince(*used_) : std::numeric_limits<double>::infinity();
  if (quiet < kUnusedSeconds) return;
  const uint64_t current = run_.current.number();
  const bool surveyed = surveyed_ == current;
  // Nobody is told of a loss that is none.
  const bool known = surveyed || holdings_.cluster().KeepingMembers().empty();
  holdings_.SetUse(true, known && quiet >= idle_after,
                   surveyed && IsOnDisk(current));
}

bool Usage::TakeSurveyDue() {
  const v1::Retain& retain = holdings_.retain();
  if (!holdings_.HasPinsInMemory() &&
      (!retain.unused() || retain.on_disk() || retain.current() == 0)) {
    pause_ = 0;
    survey_at_ = {};
    return false;
  }
  if (Clock::now() < survey_at_ || holdings_.cluster().KeepingMembers().empty())
    return false;
  pause_ = std::clamp(2 * pause_, 0.25, 30.0);
  survey_at_ = After(pause_);
  return true;
}

void Usage::NoteSurvey(uint64_t current, std::set<uint64_t> on_disk) {
  surveyed_ = current;
  on_disk_ = std::move(on_disk);
}

}  // namespace unstick
