#include "model/selection.h"

#include <string>

#include "base/text.h"
#include "model/names.h"

namespace unstick {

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
  std::vector<std::string> problems;
  // Filling one name of a tie fills them all, so the run need know only one.
  absl::flat_hash_map<std::string, size_t> through_tie;
  for (const Tie& tie : wanted.ties) {
    const std::string* known = nullptr;
    size_t tensor = 0;
    for (const std::string& name : tie) {
      const auto position = manifest.Find(WithoutWrappers(name));
      if (!position) continue;
      if (known != nullptr && *position != tensor) {
        problems.push_back(
            fmt::format("{} and {} share memory, but the run does not tie them",
                        Quoted(*known), Quoted(name)));
      }
      known = &name;
      tensor = *position;
    }
    if (known == nullptr) continue;
    for (const std::string& name : tie) through_tie[name] = tensor;
  }

  std::vector<size_t> positions;
  std::vector<std::string> unknown;
  for (const Shard& slice : wanted.shards) {
    auto position = manifest.Find(WithoutWrappers(slice.name));
    if (!position && through_tie.contains(slice.name)) {
      position = through_tie[slice.name];
    }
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
  if (problems.empty()) return positions;
  return Invalid("{}", JoinSome(problems, "; "));
}

}  // namespace unstick
