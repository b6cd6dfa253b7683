// Where a sidecar finds the slices of one load, and how it stages the rest.
#ifndef UNSTICK_MODEL_LOAD_PLAN_H_
#define UNSTICK_MODEL_LOAD_PLAN_H_

#include <absl/container/flat_hash_set.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "base/status.h"
#include "model/routes.h"

namespace unstick {

struct LoadPlan {
  std::vector<Move> from_own;   // Out of the shards of the sidecar's own ranks.
  std::vector<Move> from_copy;  // Out of its copy of the declared slices.
  // These lack parts, and get none of them from the copy.
  std::vector<Want> staged;
};

// Either layout may be empty. The copy has none of the sidecar's own shards.
absl::StatusOr<LoadPlan> PlanLoad(const Manifest& manifest, const Holding& own,
                                  const Holding& copy,
                                  std::span<const Want> wants);

// The wants that `own` does not have whole, each once and in one order.
Holding SlicesToReceive(const Manifest& manifest, const Holding& own,
                        std::span<const Want> wants);

// The slices whose moves take only whole extents, whose digests are known.
struct WholeExtents {
  absl::flat_hash_set<size_t> slices;
  std::vector<std::pair<size_t, size_t>>
      pairs;  // Of such a slice and an extent.
};
WholeExtents WholeExtentsOf(const Holding& layout, std::span<const Move> moves);

// A part of the staged wants that fits one buffer.
struct LoadWindow {
  // For routing out of the window's copy. They point into `parts`.
  std::vector<Want> Wants() const;

  Holding parts;
  std::vector<Want> wholes;  // For each part, the want that it is of.
};
std::vector<LoadWindow> CutIntoWindows(const Manifest& manifest,
                                       std::span<const Want> wants,
                                       uint64_t limit);

}  // namespace unstick

#endif  // UNSTICK_MODEL_LOAD_PLAN_H_
