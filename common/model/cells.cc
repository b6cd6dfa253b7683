#include "model/cells.h"

#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <vector>

#include "model/geometry.h"
#include "model/work_limits.h"

namespace unstick {
namespace {

struct ClaimedBox {
  Box box;
  const Claim* claim;
};
// Most cells have one holder and one want.
using Boxes = absl::InlinedVector<const ClaimedBox*, 4>;

// One dimension at a time, and each slab only by the boxes that are in it. One
// grid for all would cut a whole tensor at the ragged ends of flat shards.
class Cutter {
 public:
  Cutter(const Shape& shape, uint64_t& work, OnCell on_cell)
      : cell_{shape, shape}, work_(work), on_cell_(on_cell) {}

  absl::Status Cut(size_t d, const Boxes& boxes) {
    if (std::ranges::none_of(boxes,
                             [](auto* one) { return one->claim->wants; })) {
      return absl::OkStatus();
    }
    if (d == cell_.offset.size()) {
      claims_.clear();
      for (const ClaimedBox* one : boxes) claims_.push_back(one->claim);
      return on_cell_(cell_, claims_);
    }
    std::vector<uint64_t> edges;
    for (const ClaimedBox* one : boxes) {
      edges.push_back(one->box.offset[d]);
      edges.push_back(one->box.offset[d] + one->box.extent[d]);
    }
    std::ranges::sort(edges);
    edges.erase(std::unique(edges.begin(), edges.end()), edges.end());
    std::vector<Boxes> slabs(edges.size() - 1);
    for (const ClaimedBox* one : boxes) {
      const uint64_t start = one->box.offset[d];
      size_t slab = std::ranges::lower_bound(edges, start) - edges.begin();
      for (; edges[slab] < start + one->box.extent[d]; ++slab, ++work_) {
        slabs[slab].push_back(one);
      }
      RETURN_IF_ERROR(CheckCount(work_, "cuts of slices by shards and slices",
                                 kMaxCutsPerSchedule));
    }
    for (size_t slab = 0; slab < slabs.size(); ++slab) {
      cell_.offset[d] = edges[slab];
      cell_.extent[d] = edges[slab + 1] - edges[slab];
      RETURN_IF_ERROR(Cut(d + 1, slabs[slab]));
    }
    return absl::OkStatus();
  }

 private:
  Box cell_;
  std::vector<const Claim*> claims_;
  uint64_t& work_;
  const OnCell on_cell_;
};

}  // namespace

absl::Status ForEachCell(const Shape& shape, std::span<const Claim> claims,
                         uint64_t& work, OnCell on_cell) {
  std::vector<ClaimedBox> claimed;
  for (const Claim& claim : claims) {
    for (Box& box : AsBoxes(shape, claim.extent->region)) {
      claimed.push_back({std::move(box), &claim});
    }
  }
  Boxes all;
  for (const ClaimedBox& one : claimed) all.push_back(&one);
  return Cutter(shape, work, on_cell).Cut(0, all);
}

}  // namespace unstick
