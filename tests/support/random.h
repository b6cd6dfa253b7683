// Seeded choices for property tests, and random cuts of a tensor.
#ifndef UNSTICK_TESTS_SUPPORT_RANDOM_H_
#define UNSTICK_TESTS_SUPPORT_RANDOM_H_

#include <algorithm>
#include <cstdint>
#include <random>
#include <vector>

#include "kernels/core/region.h"

namespace unstick::testing {

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  uint64_t Bits() { return engine_(); }
  uint64_t Between(uint64_t least, uint64_t most) {
    return least + Bits() % (most - least + 1);
  }
  bool OneIn(uint64_t n) { return Bits() % n == 0; }

  // Up to four dimensions and about `elements` elements; sometimes a scalar.
  Shape AnyShape(uint64_t elements) {
    Shape shape(Between(0, 4));
    for (uint64_t& extent : shape) {
      extent = Between(1, &extent == &shape.back()
                              ? elements
                              : std::min<uint64_t>(elements, 9));
      elements /= extent;
    }
    return shape;
  }

  // Regions that tile the tensor: boxes, or flat ranges. Some may be empty.
  std::vector<Region> Cut(const Shape& shape) {
    std::vector<Region> regions;
    if (shape.empty() || OneIn(3)) {
      const uint64_t total = ElementCount(shape);
      uint64_t at = 0;
      for (uint64_t cuts = Between(0, 4); cuts > 0; --cuts) {
        const uint64_t count = Between(0, total - at);
        regions.emplace_back(FlatRange{at, count});
        at += count;
      }
      regions.emplace_back(FlatRange{at, total - at});
      return regions;
    }
    std::vector<Box> boxes = {{Shape(shape.size(), 0), shape}};
    for (uint64_t cuts = Between(0, 6); cuts > 0; --cuts) {
      Box& low = boxes[Between(0, boxes.size() - 1)];
      Box high = low;
      const size_t d = Between(0, shape.size() - 1);
      low.extent[d] = Between(0, low.extent[d]);
      high.offset[d] += low.extent[d];
      high.extent[d] -= low.extent[d];
      boxes.push_back(high);
    }
    return {boxes.begin(), boxes.end()};
  }

 private:
  std::mt19937_64 engine_;
};

// A region's indices, found by asking every element of the tensor.
inline std::vector<uint64_t> IndicesOf(const Shape& shape,
                                       const Region& region) {
  std::vector<uint64_t> indices;
  for (uint64_t index = 0; index < ElementCount(shape); ++index) {
    bool inside = true;
    if (const auto* box = std::get_if<Box>(&region)) {
      uint64_t rest = index;
      for (size_t d = shape.size(); d-- > 0; rest /= shape[d]) {
        inside &= rest % shape[d] - box->offset[d] < box->extent[d];
      }
    } else {
      const auto& range = std::get<FlatRange>(region);
      inside = index - range.start < range.count;
    }
    if (inside) indices.push_back(index);
  }
  return indices;
}

}  // namespace unstick::testing

#endif  // UNSTICK_TESTS_SUPPORT_RANDOM_H_
