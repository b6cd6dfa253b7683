// The states of a sidecar's sessions. A client's message that has no transition
// is out of order, and ends the stream.
#ifndef UNSTICK_BRIDGE_SIDECAR_SESSION_STATES_H_
#define UNSTICK_BRIDGE_SIDECAR_SESSION_STATES_H_

#include <cstdint>

#include "bridge/state_machine.h"

namespace unstick {

struct PublishRules {
  enum class State : uint8_t {
    kNew,
    kJoining,
    kBetweenSteps,
    kBeginning,
    kInStep,
  };
  enum class Event : uint8_t {
    // The client's messages.
    kJoin,
    kBegin,
    kChunk,
    kFinish,
    // What comes of the first two.
    kGranted,
    kRefused,
  };
  using enum State;
  using enum Event;

  static constexpr char kName[] = "a publisher's session";
  static constexpr State kStart = kNew;
  static constexpr Transition<State, Event> kTransitions[] = {
      {kNew, kJoin, kJoining},         {kJoining, kGranted, kBetweenSteps},
      {kJoining, kRefused, kNew},      {kBetweenSteps, kBegin, kBeginning},
      {kBeginning, kGranted, kInStep}, {kBeginning, kRefused, kBetweenSteps},
      {kInStep, kChunk, kInStep},      {kInStep, kFinish, kBetweenSteps},
  };
};

// Heartbeats may come in any state but kNew.
struct SubscribeRules {
  enum class State : uint8_t {
    kNew,
    kOpening,
    kIdle,
    kBetweenParts,  // Idle, but the lease of the last part goes on.
    kAnswering,     // It is the sidecar's turn.
    kLending,       // The subscriber reads a batch in the sidecar's memory.
    kVerifying,     // The subscriber has had the last batch.
  };
  enum class Event : uint8_t {
    // The client's messages.
    kOpen,
    kLoad,
    kDeclare,
    kReport,
    kBatchTaken,
    kAcknowledge,
    // What the sidecar makes of them.
    kGranted,
    kRefused,
    kLendBatch,
    kSendLastBatch,
    kConfirmPart,
    kAnswer,  // In any other way, well or with a failure.
    // The lease has run out, or the coordinator or the subscriber has gone.
    kEndParts,
  };
  using enum State;
  using enum Event;

  static constexpr char kName[] = "a subscriber's session";
  static constexpr State kStart = kNew;
  static constexpr Transition<State, Event> kTransitions[] = {
      {kNew, kOpen, kOpening},
      {kOpening, kGranted, kIdle},
      {kOpening, kRefused, kNew},
      {kIdle, kLoad, kAnswering},
      {kIdle, kDeclare, kAnswering},
      {kIdle, kReport, kAnswering},
      {kBetweenParts, kLoad, kAnswering},
      {kBetweenParts, kDeclare, kAnswering},
      {kBetweenParts, kReport, kAnswering},
      {kBetweenParts, kEndParts, kIdle},
      {kAnswering, kLendBatch, kLending},
      {kAnswering, kSendLastBatch, kVerifying},
      {kAnswering, kConfirmPart, kBetweenParts},
      {kAnswering, kAnswer, kIdle},
      {kLending, kBatchTaken, kAnswering},
      {kVerifying, kAcknowledge, kAnswering},
  };
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_SESSION_STATES_H_
