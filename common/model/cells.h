// Cuts a tensor into cells: boxes that each claim has all of, or none of.
#ifndef UNSTICK_MODEL_CELLS_H_
#define UNSTICK_MODEL_CELLS_H_

#include <absl/functional/function_ref.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/status.h"
#include "model/placement.h"

namespace unstick {

// Somebody holds or wants an extent.
struct Claim {
  const Extent* extent;
  uint32_t who;
  bool wants;
};

// The claims that have the cell come in the order in which they were given.
using OnCell =
    absl::FunctionRef<absl::Status(const Box&, std::span<const Claim* const>)>;

// Only cells that somebody wants. It counts its effort in `work`, and fails
// once that is above the limit.
absl::Status ForEachCell(const Shape& shape, std::span<const Claim> claims,
                         uint64_t& work, OnCell on_cell);

}  // namespace unstick

#endif  // UNSTICK_MODEL_CELLS_H_
