#include "bridge/coordinator/assembly.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "base/text.h"

namespace unstick {
namespace {

// What the parts have of one tensor.
struct Found {
  std::optional<Digest> whole;
  Digest of_tiles;
  uint64_t in_tiles = 0;  // Elements.
};

absl::Status Conflict(const Tensor& tensor) {
  return WrongBits("the parts disagree on tensor {}", Quoted(tensor.name));
}

absl::StatusOr<std::vector<Found>> Survey(
    const Manifest& manifest, std::span<const RestoredPart* const> parts,
    std::span<const size_t> chosen) {
  std::vector<Found> found(manifest.tensors().size());
  absl::flat_hash_map<uint64_t, std::pair<const Extent*, Digest>> tiles;
  for (const size_t position : chosen) {
    const RestoredPart& part = *parts[position];
    for (size_t i = 0; i < part.digests.size(); ++i) {
      const Extent& extent = part.holding.extents[i];
      const Digest& digest = part.digests[i];
      Found& so_far = found[extent.tensor];
      bool agrees = true;
      if (extent.tile == kWhole) {
        agrees = std::exchange(so_far.whole, digest).value_or(digest) == digest;
      } else if (const auto [tile, is_new] =
                     tiles.try_emplace(extent.tile, &extent, digest);
                 is_new) {
        so_far.of_tiles.Add(digest.value());
        so_far.in_tiles += ElementCount(extent.region);
      } else {
        const auto& [replica, its_digest] = tile->second;
        agrees = replica->tensor == extent.tensor &&
                 replica->region == extent.region && its_digest == digest;
      }
      if (!agrees) return Conflict(manifest.tensors()[extent.tensor]);
    }
  }
  return found;
}

absl::StatusOr<Assembly> AssembleFrom(
    const Manifest& manifest, const std::string& digest,
    std::span<const RestoredPart* const> parts, std::vector<size_t> chosen) {
  ASSIGN_OR_RETURN(const std::vector<Found> found,
                   Survey(manifest, parts, chosen));
  // Only all of a tensor's tiles add up to something that the ledger vouches
  // for. Some of them, beside a whole copy, would be served unchecked.
  const auto is_unproven = [&](const Extent& extent) {
    const Found& so_far = found[extent.tensor];
    return extent.tile != kWhole && so_far.whole &&
           so_far.in_tiles <
               ElementCount(manifest.tensors()[extent.tensor].shape);
  };
  if (std::erase_if(chosen, [&](size_t position) {
        return std::ranges::any_of(parts[position]->holding.extents,
                                   is_unproven);
      }) > 0) {
    return AssembleFrom(manifest, digest, parts, std::move(chosen));
  }
  std::vector<Digest> digests;
  for (size_t i = 0; i < found.size(); ++i) {
    const Tensor& tensor = manifest.tensors()[i];
    const auto& [whole, of_tiles, in_tiles] = found[i];
    const uint64_t count = ElementCount(tensor.shape);
    if (!whole && in_tiles < count) {
      return NotFound("no sidecar has read {} of tensor {}",
                      in_tiles == 0 ? "any" : "the rest", Quoted(tensor.name));
    }
    digests.push_back(whole.value_or(of_tiles));
    if (in_tiles > count || (in_tiles == count && of_tiles != digests.back())) {
      return Conflict(tensor);
    }
  }
  if (!digest.empty() && ToHex(ModelDigest(manifest, digests)) != digest) {
    return WrongBits("what was read does not have the ledger's digest");
  }
  return Assembly{std::move(chosen), std::move(digests)};
}

}  // namespace

// A step that was published again may have left parts of several commits, and
// those fit together only if the sharding was the same.
absl::StatusOr<Assembly> Assemble(const Manifest& manifest,
                                  const std::string& digest,
                                  std::span<const RestoredPart* const> parts) {
  std::map<uint64_t, std::vector<size_t>> by_origin;
  for (size_t i = 0; i < parts.size(); ++i) {
    by_origin[parts[i]->origin].push_back(i);
  }
  if (by_origin.size() > 1) {
    for (const auto& [origin, some] : by_origin) {
      auto assembly = AssembleFrom(manifest, digest, parts, some);
      if (assembly.ok()) return assembly;
    }
  }
  if (parts.empty()) return NotFound("no sidecar has read any of it");
  std::vector<size_t> all(parts.size());
  std::iota(all.begin(), all.end(), 0);
  return AssembleFrom(manifest, digest, parts, std::move(all));
}

}  // namespace unstick
