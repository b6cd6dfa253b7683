#include "model/placement.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <utility>

namespace unstick {
namespace {

// A shard that its holder stores.
struct Kept {
  size_t tensor;
  uint64_t tile;
  const Region* region;
  int64_t* extent;  // To be filled in.
};

std::vector<Extent> ExtentsOf(const Manifest& manifest,
                              std::vector<Kept> kept) {
  std::stable_sort(kept.begin(), kept.end(),
                   [](auto& a, auto& b) { return a.tensor < b.tensor; });
  std::vector<Extent> extents;
  for (auto first = kept.begin(); first != kept.end();) {
    const size_t tensor = first->tensor;
    const Shape& shape = manifest.tensors()[tensor].shape;
    uint64_t count = 0;
    auto end = first;
    for (; end != kept.end() && end->tensor == tensor; ++end) {
      count += ElementCount(*end->region);
    }
    const bool whole = count == ElementCount(shape);
    if (whole) extents.push_back({tensor, WholeTensor(shape)});
    for (; first != end; ++first) {
      if (!whole) extents.push_back({tensor, *first->region, first->tile});
      *first->extent = static_cast<int64_t>(extents.size()) - 1;
    }
  }
  return extents;
}

}  // namespace

Holding LayOut(const Manifest& manifest, std::vector<Extent> extents) {
  uint64_t end = 0;
  for (Extent& extent : extents) {
    const Tensor& tensor = manifest.tensors()[extent.tensor];
    const uint64_t size = SizeOf(tensor.served_dtype());
    const Strip first = Strips(tensor.shape, extent.region, {0, 1})[0];
    extent.offset = AlignedStart(end, first.first, size);
    end = RoundUp(extent.offset + ElementCount(extent.region) * size, 64);
  }
  return {std::move(extents), end};
}

Placement PlaceOnHolders(const ShardPlan& plan,
                         std::span<const Layout* const> layouts,
                         std::span<const size_t> holder_of_rank) {
  const size_t holders =
      *std::max_element(holder_of_rank.begin(), holder_of_rank.end()) + 1;
  std::vector<std::vector<Kept>> kept(holders);
  std::vector<absl::flat_hash_set<uint64_t>> tiles(holders);
  Placement placement;
  placement.extents.resize(layouts.size());
  for (size_t rank = 0; rank < layouts.size(); ++rank) {
    const size_t holder = holder_of_rank[rank];
    placement.extents[rank].assign(plan.ranks[rank].size(), kNotStored);
    for (size_t i = 0; i < plan.ranks[rank].size(); ++i) {
      const auto& [tensor, original] = plan.ranks[rank][i];
      const uint64_t tile = uint64_t{original.rank} << 32 | original.shard;
      const Region& region = layouts[rank]->shards[i].region;
      if (ElementCount(region) > 0 && tiles[holder].insert(tile).second) {
        kept[holder].push_back(
            {tensor, tile, &region, &placement.extents[rank][i]});
      }
    }
  }
  const Manifest& manifest = plan.definition->manifest;
  int64_t unused = 0;
  std::vector<Region> wholes;
  wholes.reserve(plan.scale_digests.size());
  for (size_t i = 0; i < plan.scale_digests.size(); ++i) {
    const Tensor& tensor = manifest.tensors()[i];
    if (!tensor.is_scale() || ElementCount(tensor.shape) == 0) continue;
    wholes.emplace_back(WholeTensor(tensor.shape));
    for (std::vector<Kept>& shards : kept) {
      shards.push_back({i, kWhole, &wholes.back(), &unused});
    }
  }
  for (std::vector<Kept>& shards : kept) {
    placement.holdings.push_back(
        LayOut(manifest, ExtentsOf(manifest, std::move(shards))));
  }
  return placement;
}

bool Covers(const Manifest& manifest, std::span<const Holding> holdings,
            const std::vector<bool>& usable) {
  if (std::find(usable.begin(), usable.end(), false) == usable.end()) {
    return true;
  }
  std::vector<uint64_t> held(manifest.tensors().size());
  absl::flat_hash_set<uint64_t> tiles;
  for (size_t holder = 0; holder < holdings.size(); ++holder) {
    if (!usable[holder]) continue;
    for (const Extent& extent : holdings[holder].extents) {
      if (extent.tile == kWhole || tiles.insert(extent.tile).second) {
        held[extent.tensor] += ElementCount(extent.region);
      }
    }
  }
  for (size_t i = 0; i < held.size(); ++i) {
    if (held[i] < ElementCount(manifest.tensors()[i].shape)) return false;
  }
  return true;
}

}  // namespace unstick
