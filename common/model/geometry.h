// Where two regions of a tensor meet. Regions must lie inside the shape.
#ifndef UNSTICK_MODEL_GEOMETRY_H_
#define UNSTICK_MODEL_GEOMETRY_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/core/region.h"

namespace unstick {

// The coordinates of the element with this row-major index.
Shape Coordinates(const Shape& shape, uint64_t index);

// A region as the fewest boxes, in the order of its elements. Regions with the
// same elements give the same boxes.
std::vector<Box> AsBoxes(const Shape& shape, const Region& region);

std::optional<Box> Intersect(const Box& a, const Box& b);

// Whether every element of `inner` is in `outer`.
bool Contains(const Shape& shape, const Region& outer, const Region& inner);

// A box as boxes of at most `most` elements, in the order of its elements.
std::vector<Box> Split(const Box& box, uint64_t most);

// A strip that two regions share, and where its rows lie among the packed
// elements of each.
struct Overlap {
  Strip strip;
  uint64_t from, from_stride;  // In `have`.
  uint64_t to, to_stride;      // In `want`.
};

std::vector<Overlap> Overlaps(const Shape& shape, const Region& have,
                              const Region& want);
// How many there would be.
uint64_t CountOverlaps(const Shape& shape, const Region& have,
                       const Region& want);

}  // namespace unstick

#endif  // UNSTICK_MODEL_GEOMETRY_H_
