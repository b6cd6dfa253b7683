// Whether an engine holds its weights in the format that a run serves.
#ifndef UNSTICK_BRIDGE_ENGINES_QUANTIZATION_H_
#define UNSTICK_BRIDGE_ENGINES_QUANTIZATION_H_

#include <string>

#include "bridge/engines/route.h"

namespace unstick {

// Refuses an engine that would cast fp8 weights without their scales, or 16-bit
// ones into fp8, and a route by which nothing would show that.
absl::Status CheckQuantization(const Shipment& shipment,
                               const v1::EngineSpec& spec,
                               v1::EngineRoute route, const Identity& engine);

// The engine's method, if it quantizes these weights for itself.
std::string OwnQuantization(const Shipment& shipment, const Identity& engine);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_QUANTIZATION_H_
