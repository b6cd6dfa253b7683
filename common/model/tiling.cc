#include "model/tiling.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "base/text.h"
#include "model/geometry.h"
#include "model/work_limits.h"

namespace unstick {
namespace {

struct HeldBox {
  uint32_t rank;
  Box box;
};

// Sweeps along the dimension that is cut most often, so that the usual
// shardings need one comparison a box.
absl::Status CheckDisjoint(const Shape& shape, std::vector<HeldBox>& boxes) {
  if (boxes.size() < 2) return absl::OkStatus();
  std::vector<double> crowding(shape.size());
  for (const HeldBox& held : boxes) {
    for (size_t d = 0; d < shape.size(); ++d) {
      crowding[d] += static_cast<double>(held.box.extent[d]) /
                     static_cast<double>(shape[d]);
    }
  }
  const size_t d =
      std::min_element(crowding.begin(), crowding.end()) - crowding.begin();
  std::stable_sort(boxes.begin(), boxes.end(), [&](auto& a, auto& b) {
    return a.box.offset[d] < b.box.offset[d];
  });
  // The end of the boxes that start before this one has ended.
  const auto reach = [&](auto a) {
    const uint64_t end = a->box.offset[d] + a->box.extent[d];
    return std::partition_point(a + 1, boxes.end(), [&](const HeldBox& b) {
      return b.box.offset[d] < end;
    });
  };
  uint64_t comparisons = 0;
  for (auto a = boxes.begin(); a != boxes.end(); ++a) {
    comparisons += reach(a) - (a + 1);
  }
  if (comparisons > kMaxComparisonsPerBox * boxes.size()) {
    return Invalid(
        "checking its {} boxes for overlaps takes {} comparisons each, above "
        "the limit of {}: cut along fewer dimensions",
        boxes.size(), CeilDiv(comparisons, boxes.size()),
        kMaxComparisonsPerBox);
  }
  for (auto a = boxes.begin(); a != boxes.end(); ++a) {
    for (auto b = a + 1, end = reach(a); b != end; ++b) {
      if (const std::optional<Box> both = Intersect(a->box, b->box)) {
        return Invalid(
            "shards of rank {} and rank {} overlap in part, at element {}",
            std::min(a->rank, b->rank), std::max(a->rank, b->rank),
            FormatShape(both->offset));
      }
    }
  }
  return absl::OkStatus();
}

uint64_t CoveredIn(const Box& window, std::span<const HeldBox> boxes) {
  uint64_t covered = 0;
  for (const HeldBox& held : boxes) {
    if (const std::optional<Box> both = Intersect(window, held.box)) {
      covered += ElementCount(both->extent);
    }
  }
  return covered;
}

// Halves the window until only its first uncovered element is left.
Shape FirstGap(Box window, std::span<const HeldBox> boxes) {
  for (size_t d = 0; d < window.extent.size(); ++d) {
    while (window.extent[d] > 1) {
      const uint64_t whole = window.extent[d];
      window.extent[d] = whole / 2;
      if (CoveredIn(window, boxes) == ElementCount(window.extent)) {
        window.offset[d] += whole / 2;
        window.extent[d] = whole - whole / 2;
      }
    }
  }
  return window.offset;
}

}  // namespace

absl::StatusOr<std::vector<size_t>> CheckTiling(
    const Shape& shape, std::span<const HeldRegion> regions) {
  const uint64_t total = ElementCount(shape);
  std::vector<size_t> originals(regions.size());
  std::iota(originals.begin(), originals.end(), 0);
  if (regions.size() == 1 && ElementCount(*regions[0].region) == total) {
    return originals;
  }

  std::map<Shape, size_t> first_with_key;
  std::vector<HeldBox> boxes;
  for (size_t i = 0; i < regions.size(); ++i) {
    const std::vector<Box> parts = AsBoxes(shape, *regions[i].region);
    if (parts.empty()) continue;
    Shape key;
    for (const Box& box : parts) {
      key.insert(key.end(), box.offset.begin(), box.offset.end());
      key.insert(key.end(), box.extent.begin(), box.extent.end());
    }
    originals[i] = first_with_key.try_emplace(std::move(key), i).first->second;
    if (originals[i] != i) continue;
    for (const Box& box : parts) boxes.push_back({regions[i].rank, box});
    RETURN_IF_ERROR(CheckCount(boxes.size(), "distinct boxes", kMaxBoxes));
  }
  RETURN_IF_ERROR(CheckDisjoint(shape, boxes));

  const Box whole = {Shape(shape.size(), 0), shape};
  const uint64_t covered = CoveredIn(whole, boxes);
  if (covered == total) return originals;
  return Invalid("the shards leave a gap of {} in its shape {}, starting at {}",
                 Counted(total - covered, "element"), FormatShape(shape),
                 FormatShape(FirstGap(whole, boxes)));
}

}  // namespace unstick
