#include "checkpoint/round.h"

#include <algorithm>
#include <utility>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/pass.h"
#include "model/fp8.h"

namespace unstick {
namespace {

absl::Status WriteScales(const Manifest& manifest, CheckpointWriter& writer) {
  for (size_t i = 0; i < manifest.tensors().size(); ++i) {
    const Tensor& tensor = manifest.tensors()[i];
    if (!tensor.is_scale()) continue;
    const std::vector<uint32_t> entries(ElementCount(tensor.shape),
                                        ScaleBits(tensor.exponent.value_or(0)));
    RETURN_IF_ERROR(writer.Write(i, 0, std::as_bytes(std::span(entries))));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<RoundedCheckpoint> RoundCheckpoint(
    const Checkpoint& checkpoint, const Settings& settings, uint64_t step,
    const Destination& destination,
    const std::function<void(uint64_t)>& progress) {
  if (checkpoint.IsStoredAt(destination.path)) {
    return Refused("the output {} would replace the checkpoint itself",
                   destination.path.native());
  }
  RETURN_IF_ERROR(CheckSettings(settings));
  Layout layout = checkpoint.layout();
  if (NeedsExponents(settings)) {
    ASSIGN_OR_RETURN(
        layout.exponents,
        ExponentsOfShards(layout,
                          std::bind_front(&Checkpoint::Read, &checkpoint)));
  }
  const Declaration declaration = {&settings, &layout};
  ASSIGN_OR_RETURN(ShardPlan plan, PlanShards({&declaration, 1}, nullptr));
  ASSIGN_OR_RETURN(
      CheckpointWriter writer,
      CheckpointWriter::Create(destination, plan.definition, step));

  constexpr uint64_t kChunkElements = uint64_t{1} << 20;
  std::vector<std::byte> masters(8 * kChunkElements);
  std::vector<std::byte> served(8 * kChunkElements);
  const Rounding& rounding = plan.definition->rounding;
  const int threads = cpu::DefaultThreads();
  std::vector<Tally> tallies(plan.ranks[0].size());
  for (uint32_t shard = 0; shard < tallies.size(); ++shard) {
    const PlacedShard& placed = plan.ranks[0][shard];
    const Tensor& tensor = plan.definition->manifest.tensors()[placed.tensor];
    const uint64_t count = ElementCount(tensor.shape);
    for (uint64_t at = 0; at < count; at += kChunkElements) {
      const uint64_t length = std::min(kChunkElements, count - at);
      RETURN_IF_ERROR(checkpoint.Read(shard, {at, length}, masters.data()));
      PassJob job = JobFor(tensor, rounding.seed);
      job.strip = {at, length};
      job.source = masters.data();
      job.served = served.data();
      tallies[shard].Merge(
          cpu::RunPass({&job, 1}, DrawForStep(rounding, step), threads)[0]);
      if (placed.original.shard == shard) {
        RETURN_IF_ERROR(
            writer.Write(placed.tensor, at * ServedSize(job),
                         {served.data(), length * ServedSize(job)}));
      }
      progress(length * SizeOf(tensor.dtype));
    }
  }
  ASSIGN_OR_RETURN(Accepted accepted, Judge(plan, {&tallies, 1}));
  RETURN_IF_ERROR(WriteScales(plan.definition->manifest, writer));
  RETURN_IF_ERROR(writer.Commit(accepted.model_digest));
  return RoundedCheckpoint{std::move(plan), std::move(accepted)};
}

}  // namespace unstick
