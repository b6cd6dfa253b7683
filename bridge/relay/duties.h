// A sidecar's part of a schedule, worked out once for all the rounds that use
// it.
#ifndef UNSTICK_BRIDGE_RELAY_DUTIES_H_
#define UNSTICK_BRIDGE_RELAY_DUTIES_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "bridge/relay/traffic.h"

namespace unstick {

struct Duties {
  // The layout of this sidecar's weights that a source packs from.
  using LayoutOf = std::function<absl::StatusOr<std::shared_ptr<const Holding>>(
      uint64_t subscription)>;

  static absl::StatusOr<Duties> Of(v1::Duties message,
                                   std::shared_ptr<const Definition> definition,
                                   const LayoutOf& layout_of);

  std::shared_ptr<const Definition> definition;
  uint64_t steps = 1;
  std::vector<v1::Duties::Peer> peers;
  std::vector<Duty> all;
  // For each duty that receives: its first cell among the extents of the copy.
  std::vector<size_t> first_extent;
  std::map<uint64_t, std::shared_ptr<const Holding>>
      copies;  // By subscription.
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_RELAY_DUTIES_H_
