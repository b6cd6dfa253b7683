#include "model/selection.h"

#include <algorithm>
#include <string>

#include "base/text.h"
#include "model/ties.h"
#include "model/work_limits.h"

namespace unstick {
namespace {

// Slices may repeat, so a short list could ask for buckets without end.
absl::Status CheckLoadSize(const Manifest& manifest, const Layout& wanted) {
  uint64_t bytes = 0;
  for (const Shard& slice : wanted.shards) {
    bytes += ElementCount(slice.region) * SizeOf(slice.dtype);
  }
  if (bytes <=
      std::max(kFreeLoadBytes, kMaxModelsPerLoad * manifest.served_bytes())) {
    return absl::OkStatus();
  }
  return Invalid(
      "the slices have {}, above the limit of {} times the model's {}",
      FormatBytes(bytes), kMaxModelsPerLoad,
      FormatBytes(manifest.served_bytes()));
}

}  // namespace

Layout WholeModel(const Manifest& manifest) {
  Layout layout;
  for (const Tensor& tensor : manifest.tensors()) {
    layout.shards.push_back({tensor.name, tensor.served_dtype(), tensor.shape,
                             WholeTensor(tensor.shape)});
  }
  return layout;
}

absl::StatusOr<std::vector<size_t>> MatchSlices(const Manifest& manifest,
                                                const Layout& wanted) {
  if (wanted.shards.empty()) return Invalid("there are no tensors to load");
  if (manifest.tensors().empty()) return Invalid("the run has no tensors");
  const auto find = [&](const std::string& name) {
    return manifest.Find(WithoutWrappers(name));
  };
  std::vector<std::string> problems;
  // Filling one name of a tie fills them all, so the run need know only one.
  Ties ties;
  for (const Tie& tie : wanted.ties) ties.Add(tie);
  absl::flat_hash_map<std::string, const std::string*> known_name;
  for (const Tie& tie : wanted.ties) {
    for (const std::string& name : tie) {
      if (!find(name)) continue;
      const std::string& first =
          *known_name.try_emplace(ties.Canonical(name), &name).first->second;
      if (find(first) == find(name)) continue;
      problems.push_back(
          fmt::format("{} and {} share memory, but the run does not tie them",
                      Quoted(first), Quoted(name)));
    }
  }

  std::vector<size_t> positions;
  std::vector<std::string> unknown;
  for (const Shard& slice : wanted.shards) {
    const auto tied = known_name.find(ties.Canonical(slice.name));
    const auto position =
        find(tied != known_name.end() ? *tied->second : slice.name);
    if (!position) {
      unknown.push_back(Quoted(slice.name));
      continue;
    }
    const Tensor& tensor = manifest.tensors()[*position];
    if (slice.dtype != tensor.served_dtype() || slice.shape != tensor.shape) {
      problems.push_back(
          fmt::format("tensor {} is served as {}, not {}", Quoted(slice.name),
                      FormatType(tensor.served_dtype(), tensor.shape),
                      FormatType(slice.dtype, slice.shape)));
      if (tensor.is_fp8() && problems.size() == 1) {
        problems.back() +=
            " (the run's format is fp8: load into a model that has fp8 "
            "weights and their scales)";
      }
    }
    positions.push_back(*position);
  }
  if (!unknown.empty()) {
    problems.insert(
        problems.begin(),
        fmt::format("the run has no tensor {} (its names look like {})",
                    JoinSome(unknown),
                    Quoted(manifest.tensors().front().name)));
  }
  if (!problems.empty()) return Invalid("{}", JoinSome(problems, "; "));
  RETURN_IF_ERROR(CheckLoadSize(manifest, wanted));
  return positions;
}

}  // namespace unstick
