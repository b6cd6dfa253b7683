// A version, as one engine is to get it.
#ifndef UNSTICK_BRIDGE_ENGINES_LEASED_UPDATE_H_
#define UNSTICK_BRIDGE_ENGINES_LEASED_UPDATE_H_

#include <cstdint>
#include <memory>

#include "bridge/engines/route.h"

namespace unstick {

struct LeasedUpdate {
  Update update;
  Coordinator::Leased leased;
  std::shared_ptr<void> lease;  // The sidecars keep the version while it lives.
};

// Replaces `shipment`, unless it is of this definition already.
absl::Status KeepShipmentUp(const v1::EngineSpec& spec,
                            std::shared_ptr<const Definition> definition,
                            std::shared_ptr<const Shipment>& shipment);

// `wanted` lacks only the engine's readers, and how long they may wait.
absl::StatusOr<LeasedUpdate> LeaseUpdate(
    Coordinator& coordinator, const v1::EngineSpec& spec, Wanted wanted,
    std::shared_ptr<const Shipment>& shipment, const Cancelled& cancelled);

// Until it is in the sidecars of all the engine's ranks that store their
// slices.
absl::Status AwaitArrival(Coordinator& coordinator, const v1::EngineSpec& spec,
                          const LeasedUpdate& update,
                          const Cancelled& cancelled);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_LEASED_UPDATE_H_
