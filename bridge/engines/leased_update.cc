#include "bridge/engines/leased_update.h"

#include <utility>

namespace unstick {

// Disks are slow, and a sidecar ends a lease that holds up a trainer for long.
constexpr double kLeaseSeconds = 6 * 3600;

absl::StatusOr<LeasedUpdate> LeaseUpdate(Coordinator& coordinator,
                                         const v1::EngineSpec& spec,
                                         Wanted wanted,
                                         const Cancelled& cancelled) {
  wanted.readers = coordinator.subscribers().ReadersOf(spec.run(), spec.name());
  wanted.step_by = After(spec.timeout_seconds());
  ASSIGN_OR_RETURN(
      Coordinator::Leased leased,
      coordinator.Lease(spec.run(), wanted, 0, kLeaseSeconds, cancelled));
  std::shared_ptr<void> lease(
      &coordinator, [&coordinator, run = spec.run(), number = leased.lease](
                        void*) { coordinator.EndLease(run, number); });
  const auto& definition = leased.placed->plan->definition;
  ASSIGN_OR_RETURN(NameMap names, MapNames(spec, definition->manifest));
  Update update = {leased.record, definition, *leased.digests,
                   std::move(names)};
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
