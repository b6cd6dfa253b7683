#include "kernels/core/region.h"

#include <algorithm>
#include <cstddef>

namespace unstick {
namespace {

struct Axis {
  uint64_t extent;
  uint64_t stride;
};

// A box's axes, innermost first, with those that continue each other merged.
// There are at least two, and the first has stride 1.
std::vector<Axis> MergedAxes(const Shape& shape, const Box& box) {
  std::vector<Axis> axes = {{1, 1}};
  uint64_t stride = 1;
  for (size_t d = shape.size(); d-- > 0; stride *= shape[d]) {
    if (box.extent[d] == 1) continue;
    if (axes.back().extent * axes.back().stride == stride) {
      axes.back().extent *= box.extent[d];
    } else {
      axes.push_back({box.extent[d], stride});
    }
  }
  if (axes.size() == 1) axes.push_back({1, axes[0].extent});
  return axes;
}

}  // namespace

uint64_t ElementCount(const Shape& shape) {
  uint64_t count = 1;
  for (uint64_t extent : shape) count *= extent;
  return count;
}

uint64_t ElementCount(const Region& region) {
  if (const auto* box = std::get_if<Box>(&region)) {
    return ElementCount(box->extent);
  }
  return std::get<FlatRange>(region).count;
}

Region WholeTensor(const Shape& shape) {
  return FlatRange{0, ElementCount(shape)};
}

std::vector<Strip> Strips(const Shape& shape, const Region& region,
                          FlatRange part) {
  if (part.count == 0) return {};
  if (const auto* range = std::get_if<FlatRange>(&region)) {
    return {{range->start + part.start, part.count, 1, part.count}};
  }
  const Box& box = std::get<Box>(region);
  const std::vector<Axis> axes = MergedAxes(shape, box);
  uint64_t origin = 0;
  for (size_t d = 0; d < shape.size(); ++d) {
    origin = origin * shape[d] + box.offset[d];
  }

  std::vector<Strip> strips;
  const uint64_t width = axes[0].extent;
  const uint64_t end = part.start + part.count;
  for (uint64_t at = part.start; at < end; at += strips.back().count()) {
    uint64_t first = origin;
    uint64_t rest = at;
    for (const Axis& axis : axes) {
      first += rest % axis.extent * axis.stride;
      rest /= axis.extent;
    }
    const uint64_t column = at % width;
    if (column != 0 || end - at < width) {
      const uint64_t length = std::min(width - column, end - at);
      strips.push_back({first, length, 1, length});
    } else {
      const uint64_t rows_left = axes[1].extent - at / width % axes[1].extent;
      strips.push_back({first, width, std::min(rows_left, (end - at) / width),
                        axes[1].stride});
    }
  }
  return strips;
}

std::vector<Strip> Strips(const Shape& shape, const Region& region) {
  return Strips(shape, region, {0, ElementCount(region)});
}

}  // namespace unstick
