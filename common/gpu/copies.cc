#include "gpu/copies.h"

#include <algorithm>

namespace unstick::gpu {
namespace {

// Calls visit(address, pitch, bytes before, width, rows) for blocks of the
// view's elements, in their order.
template <typename Visit>
void ForEachBlock(const cpu::View& view, FlatRange part, const Visit& visit) {
  const uint64_t size = view.element_size;
  // The innermost dimensions whose elements lie side by side make one row.
  size_t outer = view.extents.size();
  uint64_t length = outer == 0 ? view.count : 1;
  while (outer > 0 &&
         (view.extents[outer - 1] == 1 ||
          view.strides[outer - 1] == static_cast<int64_t>(length * size))) {
    length *= view.extents[--outer];
  }
  for (uint64_t done = 0; done < part.count;) {
    const uint64_t row = (part.start + done) / length;
    const uint64_t column = (part.start + done) % length;
    auto offset = static_cast<int64_t>(column * size);
    uint64_t rest = row;
    for (size_t d = outer; d-- > 0; rest /= view.extents[d]) {
      offset += static_cast<int64_t>(rest % view.extents[d]) * view.strides[d];
    }
    const uint64_t count = std::min(length - column, part.count - done);
    uint64_t rows = 1;
    if (count == length && outer > 0) {
      const uint64_t extent = view.extents[outer - 1];
      rows = std::min(extent - row % extent, (part.count - done) / length);
    }
    visit(view.data + offset, outer > 0 ? view.strides[outer - 1] : 0,
          done * size, count * size, rows);
    done += count * rows;
  }
}

}  // namespace

void AddReads(const cpu::View& view, FlatRange part, std::byte* to,
              std::vector<CopyJob>& jobs) {
  ForEachBlock(view, part,
               [&](const std::byte* block, int64_t pitch, uint64_t done,
                   uint64_t width, uint64_t rows) {
                 jobs.push_back({block, to + done, width, rows, pitch,
                                 static_cast<int64_t>(width)});
               });
}

void AddWrites(const cpu::View& view, const Piece& piece,
               const std::byte* buffer, std::vector<CopyJob>& jobs) {
  const uint64_t size = view.element_size;
  const std::byte* from = buffer + piece.buffer_offset;
  if (view.extents.empty()) {
    jobs.push_back({from, view.data + piece.slice_offset * size,
                    piece.length * size, piece.rows,
                    static_cast<int64_t>(piece.buffer_stride * size),
                    static_cast<int64_t>(piece.slice_stride * size)});
    return;
  }
  for (uint64_t row = 0; row < piece.rows; ++row) {
    ForEachBlock(
        view, {piece.slice_offset + row * piece.slice_stride, piece.length},
        [&](std::byte* block, int64_t pitch, uint64_t done, uint64_t width,
            uint64_t rows) {
          jobs.push_back({from + row * piece.buffer_stride * size + done, block,
                          width, rows, static_cast<int64_t>(width), pitch});
        });
  }
}

}  // namespace unstick::gpu
