#include "bridge/engines/leased_update.h"

#include <utility>

namespace unstick {

// Disks are slow, and a sidecar ends a lease that holds up a trainer for long.
constexpr double kLeaseSeconds = 6 * 3600;

absl::Status KeepShipmentUp(const v1::EngineSpec& spec,
                            std::shared_ptr<const Definition> definition,
                            std::shared_ptr<const Shipment>& shipment) {
  if (shipment != nullptr && shipment->definition == definition)
    return absl::OkStatus();
  ASSIGN_OR_RETURN(SavedModel model,
                   SavedModel::Of(definition->manifest, definition->layout));
  ASSIGN_OR_RETURN(NameMap names, MapNames(spec, model));
  shipment = std::make_shared<const Shipment>(
      Shipment{std::move(definition), std::move(model), std::move(names)});
  return absl::OkStatus();
}

absl::StatusOr<LeasedUpdate> LeaseUpdate(
    Coordinator& coordinator, const v1::EngineSpec& spec, Wanted wanted,
    std::shared_ptr<const Shipment>& shipment, const Cancelled& cancelled) {
  wanted.readers = coordinator.subscribers().ReadersOf(spec.run(), spec.name());
  wanted.step_by = After(spec.timeout_seconds());
  ASSIGN_OR_RETURN(
      Coordinator::Leased leased,
      coordinator.Lease(spec.run(), wanted, 0, kLeaseSeconds, cancelled));
  std::shared_ptr<void> lease(
      &coordinator, [&coordinator, run = spec.run(), number = leased.lease](
                        void*) { coordinator.EndLease(run, number); });
  RETURN_IF_ERROR(
      KeepShipmentUp(spec, leased.placed->plan->definition, shipment));
  Update update = {leased.record, shipment, *leased.digests};
  return LeasedUpdate{std::move(update), std::move(leased), std::move(lease)};
}

absl::Status AwaitArrival(Coordinator& coordinator, const v1::EngineSpec& spec,
                          const LeasedUpdate& update,
                          const Cancelled& cancelled) {
  // Its ranks may have declared their slices only now.
  coordinator.SetReaders(
      spec.run(), update.leased.lease,
      coordinator.subscribers().ReadersOf(spec.run(), spec.name()));
  return coordinator.AwaitCopies(spec.run(), update.leased,
                                 spec.timeout_seconds(), cancelled);
}

}  // namespace unstick
