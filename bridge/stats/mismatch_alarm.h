// When the policy-mismatch alarm stands, as a pure function of the sums at lag
// 0.
#ifndef UNSTICK_BRIDGE_STATS_MISMATCH_ALARM_H_
#define UNSTICK_BRIDGE_STATS_MISMATCH_ALARM_H_

#include <cstdint>
#include <optional>
#include <string>

#include "bridge/stats/settings.h"
#include "unstick/v1/mismatch_sums.pb.h"
#include "unstick/v1/stats.pb.h"

namespace unstick {

// How many of a run's last reports `Conclude` can make use of.
inline constexpr int kRecentReports = 64;

// Pools a report into a training's first ones, unless those are enough.
void AddToFirst(uint64_t version, const v1::MismatchSums& sums,
                v1::FirstReports& first);

// Follows a figure that is past its limit back through a run's versions.
class MismatchStreak {
 public:
  // `recent` has the run's first and last reports. The arguments must outlive
  // this.
  MismatchStreak(const v1::Version& current, const v1::MismatchRecord& recent,
                 const AlarmLimits& limits)
      : current_(current), recent_(recent), limits_(limits) {}

  // Newest first. False if older versions can change nothing.
  bool Extend(uint64_t version, const v1::MismatchSums& sums);

  // Adds an alarm, a note or nothing.
  void Conclude(v1::GetAlarmsResponse& response) const;

 private:
  struct Finding {
    uint64_t tokens = 0;   // That it rests on.
    std::string excesses;  // Empty if all is well.
    bool has_grown = false;
    uint64_t non_finite = 0;  // If that is what is wrong.
  };

  Finding Examine(uint64_t version, const v1::MismatchSums& sums) const;
  bool Persists() const;
  void NoteBouts(v1::GetAlarmsResponse& response) const;
  // How it has shown, if it did so report after report from the start.
  std::optional<std::string> InEachReport() const;

  const v1::Version& current_;
  const v1::MismatchRecord& recent_;
  const AlarmLimits& limits_;
  uint64_t versions_ = 0;
  uint64_t tokens_ = 0;
  uint64_t newest_ = 0;
  uint64_t oldest_ = 0;
  bool was_well_ = false;  // Before the streak.
  // Of the newest version.
  v1::Mismatch figures_;
  Finding finding_;
  // Of the versions with tokens, in the streak or before it.
  uint64_t examined_ = 0;
  uint64_t unwell_ = 0;
  uint64_t bouts_ = 0;
  bool last_was_well_ = false;
  std::string last_excesses_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_MISMATCH_ALARM_H_
