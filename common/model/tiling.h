// Whether the shards of one tensor cover it exactly.
#ifndef UNSTICK_MODEL_TILING_H_
#define UNSTICK_MODEL_TILING_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/status.h"
#include "kernels/core/region.h"

namespace unstick {

struct HeldRegion {
  uint32_t rank;
  const Region* region;
};

// For each region, the position of the first one with the same elements: its
// own, unless it is a replica. Fails on a gap or a partial overlap, naming an
// element of it.
absl::StatusOr<std::vector<size_t>> CheckTiling(
    const Shape& shape, std::span<const HeldRegion> regions);

}  // namespace unstick

#endif  // UNSTICK_MODEL_TILING_H_
