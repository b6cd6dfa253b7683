#include "bridge/sidecar/storage.h"

#include <utility>

namespace unstick {
namespace {

uint64_t PaddedBytes(const Tensor& tensor) {
  return RoundUp(tensor.served_bytes(), 64);
}

}  // namespace

Storage::Storage(std::shared_ptr<const Definition> of)
    : definition(std::move(of)) {
  for (const Tensor& tensor : definition->manifest.tensors()) {
    offsets.push_back(size);
    keys.push_back(TensorKey(tensor.name, definition->rounding.seed));
    size += PaddedBytes(tensor);
  }
}

uint64_t StorageSize(const Manifest& manifest) {
  uint64_t size = 0;
  for (const Tensor& tensor : manifest.tensors()) size += PaddedBytes(tensor);
  return size;
}

void AddIngestJobs(const Storage& storage, size_t tensor, const Region& region,
                   FlatRange part, const std::byte* source, std::byte* draft,
                   const std::byte* previous, std::vector<PassJob>& jobs) {
  const Tensor& entry = storage.tensor(tensor);
  for (const Strip& strip : Strips(entry.shape, region, part)) {
    const uint64_t offset = storage.OffsetOf(tensor, strip.first);
    jobs.push_back(
        {.strip = strip,
         .dtype = entry.dtype,
         .rounded = entry.rounded,
         .key = storage.keys[tensor],
         .source = source,
         .source_stride = strip.length,
         .served = draft != nullptr ? draft + offset : nullptr,
         .previous = previous != nullptr ? previous + offset : nullptr,
         .served_stride = strip.stride});
    source += strip.count() * SizeOf(entry.dtype);
  }
}

void AddDigestJobs(const Storage& storage, size_t tensor, const Region& region,
                   const std::byte* stored, std::vector<PassJob>& jobs) {
  const Tensor& entry = storage.tensor(tensor);
  for (const Strip& strip : Strips(entry.shape, region)) {
    jobs.push_back({.strip = strip,
                    .dtype = BitsOfSize(SizeOf(entry.served_dtype())),
                    .source = stored + storage.OffsetOf(tensor, strip.first),
                    .source_stride = strip.stride});
  }
}

std::vector<Piece> PiecesOf(const Storage& storage, size_t tensor,
                            const Region& region, FlatRange part,
                            size_t slice) {
  std::vector<Piece> pieces;
  uint64_t done = part.start;
  for (const Strip& strip :
       Strips(storage.tensor(tensor).shape, region, part)) {
    pieces.push_back({.slice = slice,
                      .length = strip.length,
                      .rows = strip.rows,
                      .buffer_offset = storage.OffsetOf(tensor, strip.first),
                      .buffer_stride = strip.stride,
                      .slice_offset = done,
                      .slice_stride = strip.length});
    done += strip.count();
  }
  return pieces;
}

}  // namespace unstick
