// Judges by the heartbeats whether a round gets on. It has no locks, clocks or
// I/O.
#ifndef UNSTICK_BRIDGE_ROUNDS_ROUND_WATCH_H_
#define UNSTICK_BRIDGE_ROUNDS_ROUND_WATCH_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "bridge/rounds/compiled_schedule.h"

namespace unstick {

class RoundWatch {
 public:
  struct Hop {
    std::string from;
    std::string to;

    auto operator<=>(const Hop&) const = default;
  };

  // The schedule must outlive it.
  RoundWatch(const CompiledSchedule& schedule, double timeout,
             Clock::time_point now);

  // A hop that is so much slower than the rest that it should be planned
  // around.
  std::optional<Hop> TakeProgress(const std::string& id,
                                  const v1::Progress& progress,
                                  Clock::time_point now);
  void NoteDone(const std::string& id, Clock::time_point now);

  bool IsPending(const std::string& id) const { return work_.contains(id); }
  bool IsOver() const { return work_.empty(); }
  // Some receivers have been done for long, and others are not.
  bool IsStraggling(Clock::time_point now) const;
  // How long it may stand still.
  double Patience() const;
  // Where nothing has moved for that long.
  std::optional<Hop> Stalled(double seconds, Clock::time_point now) const;

 private:
  // Of a hop that has had a backlog ever since `since`.
  struct Backlog {
    Clock::time_point since;
    uint64_t sent_before = 0;
    Clock::time_point moved;
    uint64_t sent = 0;
  };

  const CompiledSchedule& schedule_;
  const double timeout_;
  const Clock::time_point start_;
  Clock::time_point moved_;
  std::optional<Clock::time_point> first_done_;
  std::map<std::string, uint64_t> work_;  // Of the members that are not done.
  std::map<Hop, Backlog> backlogs_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ROUNDS_ROUND_WATCH_H_
