// What one rank holds or wants, as it states it.
#ifndef UNSTICK_MODEL_LAYOUT_H_
#define UNSTICK_MODEL_LAYOUT_H_

#include <string>
#include <vector>

#include "base/status.h"
#include "kernels/core/dtype.h"
#include "kernels/core/portable.h"
#include "kernels/core/region.h"
#include "kernels/core/stream.h"

namespace unstick {

struct Shard {
  std::string name;
  Dtype dtype = Dtype::kFloat32;
  Shape shape;  // Of the whole tensor.
  Region region;

  bool operator==(const Shard&) const = default;
};

// Names of one tensor.
using Tie = std::vector<std::string>;

struct Layout {
  std::vector<Shard> shards;
  std::vector<Tie> ties;
  // Empty, or for each shard the least fp8 exponent that its masters allow.
  std::vector<int> exponents = {};

  bool operator==(const Layout&) const = default;
};

absl::Status CheckShape(std::string_view name, const Shape& shape);
absl::Status CheckRegion(const Shard& shard);

// Names are valid, sizes within the limits, and regions inside their tensors.
// Everything else in model/ takes that for granted.
absl::Status CheckLayout(const Layout& layout);

// "bfloat16 [2, 3]"
std::string FormatType(Dtype dtype, const Shape& shape);

// The offset from `end` on at which to put packed elements whose first index is
// `first`. Philox blocks then start at multiples of 16, as wide accesses need.
inline uint64_t AlignedStart(uint64_t end, uint64_t first,
                             uint64_t element_size) {
  return RoundUp(end, 16) + first % 8 * element_size;
}

// Lays the shards out as a stream, in their order.
std::vector<StreamEntry> StreamOf(const Layout& layout);

}  // namespace unstick

#endif  // UNSTICK_MODEL_LAYOUT_H_
