// Parts of a tensor, and the row-major indices that they cover.
#ifndef UNSTICK_KERNELS_CORE_REGION_H_
#define UNSTICK_KERNELS_CORE_REGION_H_

#include <cstdint>
#include <variant>
#include <vector>

namespace unstick {

using Shape = std::vector<uint64_t>;

uint64_t ElementCount(const Shape& shape);

// Consecutive elements of the flattened tensor.
struct FlatRange {
  uint64_t start = 0;
  uint64_t count = 0;

  bool operator==(const FlatRange&) const = default;
};

// An offset and an extent for each dimension.
struct Box {
  Shape offset;
  Shape extent;

  bool operator==(const Box&) const = default;
};

// A region's elements are "packed" when they lie side by side in the order of
// their indices.
using Region = std::variant<FlatRange, Box>;

uint64_t ElementCount(const Region& region);
Region WholeTensor(const Shape& shape);

// `rows` runs of `length` consecutive indices, which start `stride` apart.
struct Strip {
  uint64_t first = 0;
  uint64_t length = 0;
  uint64_t rows = 1;
  uint64_t stride = 0;

  constexpr uint64_t count() const { return length * rows; }
};

// The strips that hold `part` of a region's packed elements, in order.
// The region must lie inside the shape.
std::vector<Strip> Strips(const Shape& shape, const Region& region,
                          FlatRange part);
std::vector<Strip> Strips(const Shape& shape, const Region& region);

}  // namespace unstick

#endif  // UNSTICK_KERNELS_CORE_REGION_H_
