#include "bridge/sidecar/slices.h"

#include <cstring>
#include <set>
#include <utility>

#include "base/text.h"
#include "model/selection.h"
#include "proto/convert.h"

namespace unstick {

absl::StatusOr<Slices> Slices::Match(std::shared_ptr<const Storage> storage,
                                     std::shared_ptr<const Layout> layout) {
  Slices slices;
  ASSIGN_OR_RETURN(slices.tensors_,
                   MatchSlices(storage->definition->manifest, *layout));
  slices.stream_ = StreamOf(*layout);
  slices.tensor_count_ =
      std::set(slices.tensors_.begin(), slices.tensors_.end()).size();
  for (const StreamEntry& entry : slices.stream_) {
    slices.bytes_ += entry.count * entry.element_size;
  }
  slices.storage_ = std::move(storage);
  slices.layout_ = std::move(layout);
  return slices;
}

void Slices::AddSharedPieces(v1::Batch& batch) const {
  for (size_t i = 0; i < count(); ++i) {
    for (const Piece& piece :
         PiecesOf(*storage_, tensors_[i], layout_->shards[i].region,
                  {0, stream_[i].count}, i)) {
      *batch.add_pieces() = ToProto(piece);
    }
  }
}

absl::Status Slices::FillChunk(Device& device, const SharedBuffer& stored,
                               uint64_t offset, uint64_t size,
                               v1::Batch& batch) const {
  batch.mutable_data()->resize(size);
  const auto data = std::as_writable_bytes(std::span(*batch.mutable_data()));
  for (const ChunkPart& part : PartsOfChunk(stream_, offset, size)) {
    const size_t i = part.entry;
    const uint64_t element = stream_[i].element_size;
    uint64_t at = part.chunk_offset;
    for (const Piece& piece :
         PiecesOf(*storage_, tensors_[i], layout_->shards[i].region,
                  part.elements, i)) {
      const uint64_t width = piece.length * element;
      RETURN_IF_ERROR(device.Download(stored.data() + piece.buffer_offset,
                                      width, piece.buffer_stride * element,
                                      data.subspan(at, piece.rows * width)));
      at += piece.rows * width;
    }
    *batch.add_pieces() = ToProto(Piece{.slice = i,
                                        .length = part.elements.count,
                                        .buffer_offset = part.chunk_offset,
                                        .slice_offset = part.elements.start});
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Digest>> Slices::Digests(
    Device& device, const SharedBuffer& stored,
    const StoredVersion& version) const {
  std::vector<Digest> digests(count());
  std::vector<PassJob> jobs;
  std::vector<size_t> slice_of_job;
  for (size_t i = 0; i < count(); ++i) {
    const Shard& slice = layout_->shards[i];
    if (stream_[i].count == ElementCount(slice.shape)) {
      digests[i] = version.tensor_digests[tensors_[i]];
      continue;
    }
    AddDigestJobs(*storage_, tensors_[i], slice.region, stored.data(), jobs);
    slice_of_job.resize(jobs.size(), i);
  }
  ASSIGN_OR_RETURN(const std::vector<Tally> tallies, device.RunPass(jobs, {}));
  for (size_t i = 0; i < tallies.size(); ++i) {
    digests[slice_of_job[i]].Add(tallies[i].digest.value());
  }
  return digests;
}

std::vector<std::string> Slices::Mismatches(std::span<const Digest> expected,
                                            std::string_view reported) const {
  std::vector<std::string> names;
  for (size_t i = 0; i < count(); ++i) {
    if (std::memcmp(&expected[i], reported.data() + i * sizeof(Digest),
                    sizeof(Digest)) != 0) {
      names.push_back(Quoted(layout_->shards[i].name));
    }
  }
  return names;
}

}  // namespace unstick
