// Which sidecar holds which parts of a version, and where in its buffer.
//
// A sidecar keeps its own ranks' shards, and replicas once. A tensor of which
// it has every part is stored whole, so one sidecar's buffer is the same for
// any sharding, and `changed` can be counted across a change of world size.
// Each also has all scales, so that the loss of another takes none away.
#ifndef UNSTICK_MODEL_PLACEMENT_H_
#define UNSTICK_MODEL_PLACEMENT_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "model/shard_plan.h"

namespace unstick {

inline constexpr uint64_t kWhole = ~uint64_t{0};
inline constexpr int64_t kNotStored = -1;

struct Extent {
  size_t tensor = 0;
  Region region;
  // Extents of one tensor that are not whole are replicas if this is equal, and
  // otherwise disjoint.
  uint64_t tile = kWhole;
  uint64_t offset = 0;  // Of its packed elements, in bytes.

  bool operator==(const Extent&) const = default;
};

struct Holding {
  std::vector<Extent> extents;  // None is empty.
  uint64_t size = 0;

  bool operator==(const Holding&) const = default;
};

// Gives the extents their offsets.
Holding LayOut(const Manifest& manifest, std::vector<Extent> extents);

struct Placement {
  std::vector<Holding> holdings;
  // For each shard of each rank: its extent in that rank's holding.
  std::vector<std::vector<int64_t>> extents;
};

// Holders are numbered from 0, with no gaps.
Placement PlaceOnHolders(const ShardPlan& plan,
                         std::span<const Layout* const> layouts,
                         std::span<const size_t> holder_of_rank);

// Whether the usable holdings together have every element.
bool Covers(const Manifest& manifest, std::span<const Holding> holdings,
            const std::vector<bool>& usable);

}  // namespace unstick

#endif  // UNSTICK_MODEL_PLACEMENT_H_
