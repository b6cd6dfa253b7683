// Shards travel as one stream of bytes, cut into chunks, so that a step costs
// no message per tensor.
#ifndef UNSTICK_KERNELS_CORE_STREAM_H_
#define UNSTICK_KERNELS_CORE_STREAM_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/core/region.h"

namespace unstick {

// Where a shard's packed elements lie. `offset` is a multiple of their size.
struct StreamEntry {
  uint64_t offset = 0;
  uint64_t count = 0;
  uint64_t element_size = 0;

  uint64_t end() const { return offset + count * element_size; }
};

// Chunks start at multiples of this, so no element straddles two.
inline constexpr uint64_t kChunkAlignment = 64;

struct ChunkPart {
  size_t entry;
  FlatRange elements;     // Of the entry.
  uint64_t chunk_offset;  // In bytes.
};

// What the chunk of `size` bytes at `offset` holds. Entries must ascend.
inline std::vector<ChunkPart> PartsOfChunk(std::span<const StreamEntry> entries,
                                           uint64_t offset, uint64_t size) {
  std::vector<ChunkPart> parts;
  auto entry = std::partition_point(
      entries.begin(), entries.end(),
      [&](const StreamEntry& e) { return e.end() <= offset; });
  for (; entry != entries.end() && entry->offset < offset + size; ++entry) {
    const uint64_t from = std::max(entry->offset, offset);
    const uint64_t to = std::min(entry->end(), offset + size);
    if (from == to) continue;
    parts.push_back({static_cast<size_t>(entry - entries.begin()),
                     {(from - entry->offset) / entry->element_size,
                      (to - from) / entry->element_size},
                     from - offset});
  }
  return parts;
}

// A two-dimensional copy out of a buffer into a slice's packed elements.
// As in unstick.v1.Piece, `buffer_offset` counts bytes and the rest elements.
struct Piece {
  uint64_t slice = 0;
  uint64_t length = 0;
  uint64_t rows = 1;
  uint64_t buffer_offset = 0;
  uint64_t buffer_stride = 0;
  uint64_t slice_offset = 0;
  uint64_t slice_stride = 0;
};

// Whether a piece stays inside a buffer of `buffer_size` bytes and a slice of
// `count` elements.
inline bool PieceFits(const Piece& piece, uint64_t buffer_size, uint64_t count,
                      uint64_t element_size) {
  const auto fits = [&](uint64_t stride, uint64_t room) {
    return piece.length <= room &&
           (piece.rows == 1 ||
            stride <= (room - piece.length) / (piece.rows - 1));
  };
  return piece.rows > 0 && piece.length > 0 &&
         piece.buffer_offset <= buffer_size && piece.slice_offset <= count &&
         fits(piece.buffer_stride,
              (buffer_size - piece.buffer_offset) / element_size) &&
         fits(piece.slice_stride, count - piece.slice_offset);
}

}  // namespace unstick

#endif  // UNSTICK_KERNELS_CORE_STREAM_H_
