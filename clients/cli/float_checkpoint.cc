#include "clients/cli/float_checkpoint.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "base/text.h"
#include "figures/parts.h"
#include "model/shard_plan.h"

namespace unstick::cli {

FloatCheckpoint::FloatCheckpoint(Checkpoint checkpoint)
    : checkpoint_(std::move(checkpoint)), warnings_(checkpoint_.warnings()) {}

absl::StatusOr<FloatCheckpoint> FloatCheckpoint::Open(
    const std::string& path, const Settings& settings,
    const std::vector<Tie>& ties) {
  RETURN_IF_ERROR(CheckSettings(settings));
  // Under its own names, which are those of the model that it began as.
  ASSIGN_OR_RETURN(Checkpoint stored,
                   Checkpoint::Open(path, ties, Checkpoint::Record::kIgnore));
  RETURN_IF_ERROR(WithContext(path, stored.WidenToMasters()));
  FloatCheckpoint result(std::move(stored));
  const std::vector<Shard>& shards = result.checkpoint_.layout().shards;

  // Planned as a trainer's masters, so that names, ties and keep patterns mean
  // what they do in a run.
  const Declaration declaration = {&settings, &result.checkpoint_.layout()};
  const auto plan = PlanShards({&declaration, 1}, nullptr);
  RETURN_IF_ERROR(WithContext(path, plan.status()));

  std::vector<Tensor> tensors = plan->definition->manifest.tensors();
  result.copies_.resize(tensors.size());
  for (size_t shard = 0; shard < shards.size(); ++shard) {
    const size_t tensor = plan->ranks[0][shard].tensor;
    tensors[tensor].dtype = result.checkpoint_.StoredDtype(shards[shard]);
    result.copies_[tensor].push_back(shard);
  }
  result.manifest_ = Manifest(std::move(tensors));
  result.rounding_ = plan->definition->rounding;
  result.warnings_.insert(result.warnings_.end(), plan->warnings.begin(),
                          plan->warnings.end());
  if (result.bytes() == 0) {
    return Invalid(
        "{} has no float32, bfloat16, float16 or block-fp8 weights{}", path,
        settings.keep ? " that --keep does not match" : "");
  }
  return result;
}

uint64_t FloatCheckpoint::bytes() const {
  uint64_t bytes = 0;
  for (const Tensor& tensor : manifest_.tensors()) {
    if (!tensor.rounded) continue;
    bytes += ElementCount(tensor.shape) * SizeOf(tensor.dtype);
  }
  return bytes;
}

std::vector<std::string> FloatCheckpoint::LeftOut() const {
  std::vector<std::string> names;
  for (const Tensor& tensor : manifest_.tensors()) {
    if (!tensor.rounded) names.push_back(tensor.name);
  }
  return names;
}

std::vector<Group> FloatCheckpoint::Groups(v1::Detail detail) const {
  std::map<std::string, std::vector<size_t>> named;
  for (size_t i = 0; i < manifest_.tensors().size(); ++i) {
    const Tensor& tensor = manifest_.tensors()[i];
    if (!tensor.rounded || ElementCount(tensor.shape) == 0) continue;
    std::string name;
    if (detail == v1::DETAIL_LAYERS) name = LayerOf(tensor.name);
    if (detail == v1::DETAIL_TENSORS) name = tensor.name;
    named[name].push_back(i);
  }
  std::vector<Group> groups;
  groups.reserve(named.size());
  for (auto& [name, tensors] : named) {
    groups.push_back({name, std::move(tensors)});
  }
  std::sort(groups.begin(), groups.end(), [](const Group& a, const Group& b) {
    return NameBefore(a.name, b.name);
  });
  return groups;
}

absl::Status FloatCheckpoint::Read(size_t tensor, uint64_t first,
                                   std::span<float> to) {
  const std::vector<size_t>& copies = copies_[tensor];
  RETURN_IF_ERROR(ReadShard(copies[0], first, to));
  for (size_t i = 1; i < copies.size(); ++i) {
    copy_.resize(to.size());
    RETURN_IF_ERROR(ReadShard(copies[i], first, copy_));
    if (std::memcmp(copy_.data(), to.data(), to.size_bytes()) == 0) continue;
    const std::vector<Shard>& shards = checkpoint_.layout().shards;
    return Invalid("tensor {} is tied to {}, but their values differ",
                   Quoted(shards[copies[0]].name),
                   Quoted(shards[copies[i]].name));
  }
  return absl::OkStatus();
}

absl::Status FloatCheckpoint::ReadShard(size_t shard, uint64_t first,
                                        std::span<float> to) {
  return checkpoint_.Read(shard, {first, to.size()},
                          std::as_writable_bytes(to).data());
}

}  // namespace unstick::cli
