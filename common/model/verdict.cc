#include "model/verdict.h"

#include <absl/strings/cord.h>

#include <string>

#include "base/text.h"
#include "model/geometry.h"

namespace unstick {
namespace {

constexpr char kDisagreementMark[] = "unstick/disagreement";

// What is wrong in a tensor, from all that its shards hold.
const char* Fault(const Tensor& tensor, const Tally& tally) {
  if (!tensor.rounded) return "a NaN";
  if (tensor.rounds_to != Dtype::kFloat16 || tally.saturated == 0) {
    return "a NaN or an infinity";
  }
  return tally.saturated == tally.non_finite
             ? "a value that overflows fp16 (magnitude 65520 or more)"
             : "a NaN, an infinity or a value that overflows fp16";
}

// Names the first bad element of the first bad tensor, whatever the sharding.
absl::Status CheckFinite(const ShardPlan& plan,
                         std::span<const std::vector<Tally>> tallies) {
  const std::vector<Tensor>& tensors = plan.definition->manifest.tensors();
  std::pair<size_t, uint64_t> first = {tensors.size(), kNoIndex};
  uint32_t holder = 0;
  Tally of_tensor;
  for (uint32_t rank = 0; rank < plan.ranks.size(); ++rank) {
    for (size_t i = 0; i < plan.ranks[rank].size(); ++i) {
      const Tally& tally = tallies[rank][i];
      const std::pair here(plan.ranks[rank][i].tensor, tally.first_non_finite);
      if (tally.non_finite == 0 || here.first > first.first) continue;
      if (here.first < first.first) of_tensor = {};
      of_tensor.Merge(tally);
      if (here >= first) continue;
      first = here;
      holder = rank;
    }
  }
  if (first.first == tensors.size()) return absl::OkStatus();
  const Tensor& tensor = tensors[first.first];
  return Invalid(
      "tensor {} has {} at index {}, element {}{}", Quoted(tensor.name),
      Fault(tensor, of_tensor), first.second,
      FormatShape(Coordinates(tensor.shape, first.second)),
      plan.ranks.size() > 1 ? fmt::format(", on rank {}", holder) : "");
}

absl::Status Disagreement(const Tensor& tensor, uint32_t rank, uint32_t other) {
  if (rank == other && !tensor.aliases.empty()) {
    return Invalid("tensor {} is tied to {}, but their values differ",
                   Quoted(tensor.name), Quoted(tensor.aliases[0]));
  }
  absl::Status status = Invalid(
      "replicas disagree: rank {} and rank {} sent different values for the "
      "same elements of tensor {}",
      rank, other, Quoted(tensor.name));
  status.SetPayload(kDisagreementMark, absl::Cord());
  return status;
}

}  // namespace

absl::StatusOr<Accepted> Judge(const ShardPlan& plan,
                               std::span<const std::vector<Tally>> tallies) {
  RETURN_IF_ERROR(CheckFinite(plan, tallies));
  const Manifest& manifest = plan.definition->manifest;
  Accepted accepted;
  accepted.tensor_tallies.resize(manifest.tensors().size());
  for (uint32_t rank = 0; rank < plan.ranks.size(); ++rank) {
    for (uint32_t i = 0; i < plan.ranks[rank].size(); ++i) {
      const auto [tensor, original] = plan.ranks[rank][i];
      const Tally& tally = tallies[rank][i];
      if (original == ShardId{rank, i}) {
        accepted.tensor_tallies[tensor].Merge(tally);
        accepted.total.Merge(tally);
      } else if (tally.digest !=
                 tallies[original.rank][original.shard].digest) {
        return Disagreement(manifest.tensors()[tensor], original.rank, rank);
      }
    }
  }
  for (size_t i = 0; i < plan.scale_digests.size(); ++i) {
    accepted.tensor_tallies[i].digest.Add(plan.scale_digests[i].value());
  }
  for (const Tally& tally : accepted.tensor_tallies) {
    accepted.tensor_digests.push_back(tally.digest);
  }
  for (const Tensor& tensor : manifest.tensors()) {
    if (tensor.rounded) accepted.rounded += ElementCount(tensor.shape);
  }
  accepted.model_digest = ModelDigest(manifest, accepted.tensor_digests);
  return accepted;
}

bool IsDisagreement(const absl::Status& status) {
  return status.GetPayload(kDisagreementMark).has_value();
}

}  // namespace unstick
