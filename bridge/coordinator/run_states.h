// The states of a run and of each publishing rank, as the coordinator has them.
#ifndef UNSTICK_BRIDGE_COORDINATOR_RUN_STATES_H_
#define UNSTICK_BRIDGE_COORDINATOR_RUN_STATES_H_

#include <cstdint>

#include "bridge/state_machine.h"

namespace unstick {

// A run has one draft at a time, and stands still while it writes the ledger.
struct RunRules {
  enum class State : uint8_t {
    kBetweenSteps,
    kWritingBetweenSteps,  // A launch, a pin or a rollback.
    kInStep,               // A draft is open.
    kWritingInStep,        // Its commit, a launch or a pin.
  };
  enum class Event : uint8_t { kOpen, kCommit, kRefuse, kWrite, kWritten };
  using enum State;
  using enum Event;

  static constexpr char kName[] = "a run";
  static constexpr State kStart = kBetweenSteps;
  static constexpr Transition<State, Event> kTransitions[] = {
      {kBetweenSteps, kOpen, kInStep},
      {kBetweenSteps, kWrite, kWritingBetweenSteps},
      {kWritingBetweenSteps, kWritten, kBetweenSteps},
      {kInStep, kCommit, kBetweenSteps},
      {kInStep, kRefuse, kBetweenSteps},
      {kInStep, kWrite, kWritingInStep},
      {kWritingInStep, kWritten, kInStep},
  };
};

// Of one connection. A rank that comes back has a new one.
struct RankRules {
  enum class State : uint8_t {
    kIdle,
    kArrived,   // It waits for the others to arrive.
    kSending,   // Its shards go into the draft.
    kReported,  // It waits for the others to report.
    kGone,
  };
  enum class Event : uint8_t {
    kArrive,
    kTurnAway,
    kOpen,  // The draft.
    kReport,
    kClose,  // The draft, with a commit or a refusal.
    kLeave,
  };
  using enum State;
  using enum Event;

  static constexpr char kName[] = "a rank";
  static constexpr State kStart = kIdle;
  static constexpr Transition<State, Event> kTransitions[] = {
      {kIdle, kArrive, kArrived},
      {kArrived, kTurnAway, kIdle},
      {kArrived, kOpen, kSending},
      {kSending, kReport, kReported},
      {kSending, kClose, kIdle},
      {kReported, kClose, kIdle},
      // It cannot leave a draft: that is refused first.
      {kIdle, kLeave, kGone},
      {kArrived, kLeave, kGone},
  };
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_RUN_STATES_H_
