#include "model/load_plan.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "model/geometry.h"
#include "model/work_limits.h"

namespace unstick {
namespace {

constexpr size_t kMostPartsOfWindow = 4096;

absl::flat_hash_map<size_t, uint64_t> ElementsBySlice(
    std::span<const Move> moves) {
  absl::flat_hash_map<size_t, uint64_t> counts;
  for (const Move& move : moves) counts[move.piece.slice] += move.strip.count();
  return counts;
}

Extent ExtentOf(const Manifest& manifest, size_t tensor, Box box) {
  const Shape& shape = manifest.tensors()[tensor].shape;
  if (box.extent == shape) return {tensor, WholeTensor(shape)};
  return {tensor, std::move(box), 0};
}

}  // namespace

absl::StatusOr<LoadPlan> PlanLoad(const Manifest& manifest, const Holding& own,
                                  const Holding& copy,
                                  std::span<const Want> wants) {
  const Holding* const both[] = {&own, &copy};
  RETURN_IF_ERROR(CheckRoutable(manifest, both, wants));
  LoadPlan plan = {
      Route(manifest, own, wants), Route(manifest, copy, wants), {}};
  auto in_own = ElementsBySlice(plan.from_own);
  auto in_copy = ElementsBySlice(plan.from_copy);
  absl::flat_hash_set<size_t> not_from_own;
  absl::flat_hash_set<size_t> not_from_copy;
  for (const Want& want : wants) {
    const uint64_t count = ElementCount(*want.region);
    if (in_own[want.slice] == count) {
      not_from_copy.insert(want.slice);
    } else if (in_copy[want.slice] == count) {
      not_from_own.insert(want.slice);
    } else if (in_own[want.slice] + in_copy[want.slice] != count) {
      not_from_copy.insert(want.slice);
      plan.staged.push_back(want);
    }
  }
  std::erase_if(plan.from_own, [&](const Move& move) {
    return not_from_own.contains(move.piece.slice);
  });
  std::erase_if(plan.from_copy, [&](const Move& move) {
    return not_from_copy.contains(move.piece.slice);
  });
  return plan;
}

Holding SlicesToReceive(const Manifest& manifest, const Holding& own,
                        std::span<const Want> wants) {
  const std::vector<bool> held = HeldWhole(manifest, own, wants);
  std::vector<std::tuple<size_t, Shape, Shape>> boxes;
  for (size_t i = 0; i < wants.size(); ++i) {
    if (held[i]) continue;
    for (Box& box :
         AsBoxes(manifest.tensors()[wants[i].tensor].shape, *wants[i].region)) {
      boxes.emplace_back(wants[i].tensor, std::move(box.offset),
                         std::move(box.extent));
    }
  }
  std::ranges::sort(boxes);
  boxes.erase(std::unique(boxes.begin(), boxes.end()), boxes.end());
  std::vector<Extent> extents;
  extents.reserve(boxes.size());
  for (auto& [tensor, offset, extent] : boxes)
    extents.push_back(
        ExtentOf(manifest, tensor, {std::move(offset), std::move(extent)}));
  return LayOut(manifest, std::move(extents));
}

WholeExtents WholeExtentsOf(const Holding& layout,
                            std::span<const Move> moves) {
  std::map<std::pair<size_t, size_t>, uint64_t> taken;
  WholeExtents whole;
  for (const Move& move : moves) {
    taken[{move.piece.slice, move.extent}] += move.strip.count();
    whole.slices.insert(move.piece.slice);
  }
  for (const auto& [pair, count] : taken) {
    if (count != ElementCount(layout.extents[pair.second].region))
      whole.slices.erase(pair.first);
  }
  for (const auto& [pair, count] : taken) {
    if (whole.slices.contains(pair.first)) whole.pairs.push_back(pair);
  }
  return whole;
}

std::vector<Want> LoadWindow::Wants() const {
  std::vector<Want> wants = wholes;
  for (size_t i = 0; i < wants.size(); ++i)
    wants[i].within = &parts.extents[i].region;
  return wants;
}

std::vector<LoadWindow> CutIntoWindows(const Manifest& manifest,
                                       std::span<const Want> wants,
                                       uint64_t limit) {
  std::vector<LoadWindow> windows;
  for (const Want& want : wants) {
    const Tensor& tensor = manifest.tensors()[want.tensor];
    const uint64_t element_size = SizeOf(tensor.served_dtype());
    for (const Box& whole : AsBoxes(tensor.shape, *want.region)) {
      for (Box& box : Split(whole, limit / element_size)) {
        const uint64_t size =
            RoundUp(ElementCount(box.extent) * element_size, 64);
        if (windows.empty() || windows.back().parts.size + size > limit ||
            windows.back().wholes.size() == kMostPartsOfWindow) {
          windows.emplace_back();
        }
        windows.back().parts.extents.push_back(
            ExtentOf(manifest, want.tensor, std::move(box)));
        windows.back().parts.size += size;
        windows.back().wholes.push_back(want);
      }
    }
  }
  return windows;
}

}  // namespace unstick
