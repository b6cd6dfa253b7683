// What the coordinator and the links must agree on.
#ifndef UNSTICK_BRIDGE_TRANSPORT_RULES_H_
#define UNSTICK_BRIDGE_TRANSPORT_RULES_H_

namespace unstick {

// Forming NCCL's communicator takes long, so it gets this many peer timeouts.
// That is also a link's own deadline, as a backstop: the coordinator knows
// better who is at fault.
inline constexpr double kFormingTimeouts = 4;

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_TRANSPORT_RULES_H_
