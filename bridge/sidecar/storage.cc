#include "bridge/sidecar/storage.h"

#include <utility>

#include "kernels/core/gather.h"
#include "proto/convert_cluster.h"

namespace unstick {

bool Storage::IsLaidOutLike(const Storage& other) const {
  return this == &other ||
         (holding == other.holding &&
          Differences(definition.manifest, other.definition.manifest).empty());
}

absl::StatusOr<Ingest> Ingest::Of(const v1::Assignment& assignment,
                                  std::shared_ptr<const Layout> layout) {
  const auto storage = std::make_shared<Storage>();
  ASSIGN_OR_RETURN(storage->definition, FromProto(assignment.definition()));
  const Manifest& manifest = storage->definition.manifest;
  ASSIGN_OR_RETURN(storage->holding, FromProto(assignment.holding(), manifest));
  const std::vector<Extent>& extents = storage->holding.extents;

  const auto shards = static_cast<int>(layout->shards.size());
  absl::Status misfit = Internal("the assignment does not fit the shards");
  if (assignment.tensors_size() != shards ||
      assignment.extents_size() != shards ||
      assignment.sample_every_size() != shards) {
    return misfit;
  }
  Ingest ingest;
  for (int i = 0; i < shards; ++i) {
    const int64_t extent = assignment.extents(i);
    if (assignment.tensors(i) >= manifest.tensors().size() ||
        extent >= std::ssize(extents)) {
      return misfit;
    }
    const Tensor& tensor = manifest.tensors()[assignment.tensors(i)];
    ingest.targets_.push_back(
        {&tensor, extent < 0 ? nullptr : &extents[extent],
         JobFor(tensor, storage->definition.rounding.seed),
         TensorSample(tensor.name, ElementCount(tensor.shape),
                      assignment.sample_every(i))});
  }
  ingest.storage_ = storage;
  ingest.layout_ = std::move(layout);
  return ingest;
}

void Ingest::AddJobs(size_t shard, FlatRange part, const std::byte* source,
                     std::byte* draft, const std::byte* previous,
                     std::vector<PassJob>& jobs) const {
  const auto& [tensor, extent, like, sample] = targets_[shard];
  uint64_t done = part.start;
  for (const Strip& strip :
       Strips(tensor->shape, layout_->shards[shard].region, part)) {
    PassJob& job = jobs.emplace_back(like);
    job.strip = strip;
    job.source = source;
    job.source_stride = strip.length;
    if (extent != nullptr) {
      // An extent is the whole tensor, or else exactly this shard.
      const bool whole = extent->tile == kWhole;
      const uint64_t offset =
          extent->offset + (whole ? strip.first : done) * ServedSize(job);
      job.served = draft + offset;
      job.previous = previous != nullptr ? previous + offset : nullptr;
      job.served_stride = whole ? strip.stride : strip.length;
    }
    source += strip.count() * SizeOf(tensor->dtype);
    done += strip.count();
  }
}

void Ingest::AddPicks(size_t shard, const PassJob& job, const std::byte* chunk,
                      std::vector<uint32_t>& picks) const {
  const uint64_t start = job.source - chunk;
  const uint64_t size = SizeOf(job.dtype);
  targets_[shard].sample.ForEachIn(job.strip, [&](uint64_t, uint64_t position) {
    picks.push_back(PickOf(start + position * size, /*bf16=*/!job.rounded));
  });
}

}  // namespace unstick
