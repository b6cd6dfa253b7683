#include "model/geometry.h"

#include <algorithm>
#include <utility>

namespace unstick {
namespace {

// One dimension of an overlap, with its strides in the three index spaces.
struct Axis {
  uint64_t extent, stride, from_stride, to_stride;
};

// `from` and `to` are where the two boxes start among their regions' elements.
// Returns how many overlaps there are, and adds them unless `overlaps` is null.
uint64_t AddOverlaps(const Shape& shape, const Box& have, uint64_t from,
                     const Box& want, uint64_t to,
                     std::vector<Overlap>* overlaps) {
  const std::optional<Box> both = Intersect(have, want);
  if (!both) return 0;
  uint64_t first = 0;
  // Innermost first, with those that continue each other everywhere merged.
  std::vector<Axis> axes = {{1, 1, 1, 1}};
  Axis next = axes[0];
  for (size_t d = shape.size(); d-- > 0;) {
    first += both->offset[d] * next.stride;
    from += (both->offset[d] - have.offset[d]) * next.from_stride;
    to += (both->offset[d] - want.offset[d]) * next.to_stride;
    next.extent = both->extent[d];
    Axis& last = axes.back();
    if (last.extent * last.stride == next.stride &&
        last.extent * last.from_stride == next.from_stride &&
        last.extent * last.to_stride == next.to_stride) {
      last.extent *= next.extent;
    } else if (next.extent > 1) {
      axes.push_back(next);
    }
    next.stride *= shape[d];
    next.from_stride *= have.extent[d];
    next.to_stride *= want.extent[d];
  }
  const uint64_t length = axes[0].extent;
  const Axis rows = axes.size() > 1 ? axes[1] : Axis{1, length, length, length};
  const uint64_t strips = ElementCount(both->extent) / length / rows.extent;
  for (uint64_t i = 0; overlaps != nullptr && i < strips; ++i) {
    Overlap overlap = {{first, length, rows.extent, rows.stride},
                       from,
                       rows.from_stride,
                       to,
                       rows.to_stride};
    uint64_t rest = i;
    for (size_t a = 2; a < axes.size(); rest /= axes[a++].extent) {
      const uint64_t at = rest % axes[a].extent;
      overlap.strip.first += at * axes[a].stride;
      overlap.from += at * axes[a].from_stride;
      overlap.to += at * axes[a].to_stride;
    }
    overlaps->push_back(overlap);
  }
  return strips;
}

// The same for whole regions.
uint64_t AddOverlaps(const Shape& shape, const Region& have, const Region& want,
                     std::vector<Overlap>* overlaps) {
  const auto* a = std::get_if<FlatRange>(&have);
  const auto* b = std::get_if<FlatRange>(&want);
  if (a != nullptr && b != nullptr) {
    const uint64_t first = std::max(a->start, b->start);
    const uint64_t end = std::min(a->start + a->count, b->start + b->count);
    if (first >= end) return 0;
    const uint64_t n = end - first;
    if (overlaps != nullptr) {
      overlaps->push_back(
          {{first, n, 1, n}, first - a->start, n, first - b->start, n});
    }
    return 1;
  }
  const std::vector<Box> wanted = AsBoxes(shape, want);
  uint64_t count = 0;
  uint64_t from = 0;
  for (const Box& source : AsBoxes(shape, have)) {
    uint64_t to = 0;
    for (const Box& target : wanted) {
      count += AddOverlaps(shape, source, from, target, to, overlaps);
      to += ElementCount(target.extent);
    }
    from += ElementCount(source.extent);
  }
  return count;
}

}  // namespace

Shape Coordinates(const Shape& shape, uint64_t index) {
  Shape coordinates(shape.size());
  for (size_t d = shape.size(); d-- > 0; index /= shape[d]) {
    coordinates[d] = index % shape[d];
  }
  return coordinates;
}

std::vector<Box> AsBoxes(const Shape& shape, const Region& region) {
  if (ElementCount(region) == 0) return {};
  if (const auto* box = std::get_if<Box>(&region)) return {*box};
  if (shape.empty()) return {Box()};
  std::vector<Box> boxes;
  auto [at, left] = std::get<FlatRange>(region);
  while (left > 0) {
    Box box = {Coordinates(shape, at), Shape(shape.size(), 1)};
    uint64_t count = 1;
    for (size_t d = shape.size(); d-- > 0;) {
      box.extent[d] = std::min(shape[d] - box.offset[d], left / count);
      count *= box.extent[d];
      if (box.extent[d] < shape[d]) break;
    }
    boxes.push_back(std::move(box));
    at += count;
    left -= count;
  }
  return boxes;
}

std::optional<Box> Intersect(const Box& a, const Box& b) {
  const auto end = [&](size_t d) {
    return std::min(a.offset[d] + a.extent[d], b.offset[d] + b.extent[d]);
  };
  for (size_t d = 0; d < a.offset.size(); ++d) {
    if (std::max(a.offset[d], b.offset[d]) >= end(d)) return std::nullopt;
  }
  Box both = a;
  for (size_t d = 0; d < a.offset.size(); ++d) {
    both.offset[d] = std::max(a.offset[d], b.offset[d]);
    both.extent[d] = end(d) - both.offset[d];
  }
  return both;
}

bool Contains(const Shape& shape, const Region& outer, const Region& inner) {
  if (outer == inner || ElementCount(outer) == ElementCount(shape)) return true;
  uint64_t shared = 0;
  for (const Box& a : AsBoxes(shape, outer)) {
    for (const Box& b : AsBoxes(shape, inner)) {
      if (const auto both = Intersect(a, b)) {
        shared += ElementCount(both->extent);
      }
    }
  }
  return shared == ElementCount(inner);
}

std::vector<Box> Split(const Box& box, uint64_t most) {
  const uint64_t count = ElementCount(box.extent);
  if (count <= most) return {box};
  size_t d = 0;
  while (box.extent[d] == 1) ++d;
  const uint64_t step = std::max<uint64_t>(most / (count / box.extent[d]), 1);
  std::vector<Box> parts;
  for (uint64_t at = 0; at < box.extent[d]; at += step) {
    Box slab = box;
    slab.offset[d] += at;
    slab.extent[d] = std::min(step, box.extent[d] - at);
    for (Box& part : Split(slab, most)) parts.push_back(std::move(part));
  }
  return parts;
}

std::vector<Overlap> Overlaps(const Shape& shape, const Region& have,
                              const Region& want) {
  std::vector<Overlap> overlaps;
  AddOverlaps(shape, have, want, &overlaps);
  return overlaps;
}

uint64_t CountOverlaps(const Shape& shape, const Region& have,
                       const Region& want) {
  return AddOverlaps(shape, have, want, nullptr);
}

}  // namespace unstick
