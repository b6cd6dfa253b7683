// A state that changes only by the transitions that a table lists.
#ifndef UNSTICK_BRIDGE_STATE_MACHINE_H_
#define UNSTICK_BRIDGE_STATE_MACHINE_H_

#include <fmt/core.h>

#include <cstdlib>

namespace unstick {

template <typename State, typename Event>
struct Transition {
  State from;
  Event event;
  State to;
};

// `Rules` has the enums State and Event, and kName, kStart and kTransitions.
template <typename Rules>
class StateMachine {
 public:
  using State = Rules::State;
  using Event = Rules::Event;

  State get() const { return state_; }
  bool operator==(State state) const { return state_ == state; }

  // For an event that may come at the wrong time. Then it returns false, and
  // nothing changes.
  [[nodiscard]] bool Accept(Event event) {
    for (const Transition<State, Event>& one : Rules::kTransitions) {
      if (one.from != state_ || one.event != event) continue;
      state_ = one.to;
      return true;
    }
    return false;
  }

  // For an event that only a bug could bring at the wrong time. That ends the
  // process, since a restart is safe and going on may not be.
  void Apply(Event event) {
    if (Accept(event)) return;
    fmt::print(stderr, "unstick: a bug: {} in state {} cannot take event {}\n",
               Rules::kName, static_cast<int>(state_), static_cast<int>(event));
    std::abort();
  }

 private:
  State state_ = Rules::kStart;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATE_MACHINE_H_
