#include "gpu/patch.h"

#include <limits>
#include <vector>

#include "kernels/cpu/parallel.h"
#include "kernels/delta/delta.h"

namespace unstick::gpu {
namespace {

bool FitsView(const Piece& piece, const cpu::View& view) {
  return PieceFits(piece, std::numeric_limits<uint64_t>::max(), view.count,
                   view.element_size) &&
         piece.rows <= view.count / piece.length;
}

bool IsPackedOnHost(const Piece& piece, const PlacedView& to) {
  return to.gpu == kHost && to.view.extents.empty() &&
         (piece.rows == 1 || piece.slice_stride == piece.length);
}

// The pieces that must be packed in host memory first.
struct Detour {
  void Add(Piece piece, const PlacedView& to) {
    const uint64_t row_bytes = piece.length * to.view.element_size;
    piece.buffer_offset = size;
    piece.buffer_stride = piece.length;
    pieces.push_back(piece);
    for (uint64_t row = 0; row < piece.rows; ++row, size += row_bytes) {
      const uint64_t first = piece.slice_offset + row * piece.slice_stride;
      views.push_back(to);
      rows.push_back({piece.slice, {first, piece.length}, size});
    }
    size = RoundUp(size, kChunkAlignment);
  }

  std::vector<Piece> pieces;
  std::vector<PlacedView> views;  // Of each row.
  std::vector<ChunkPart> rows;
  uint64_t size = 0;
};

}  // namespace

absl::Status Patch(std::span<const PlacedView> views,
                   std::span<const Piece> pieces,
                   std::span<const std::byte> code) {
  Detour detour;
  for (const Piece& piece : pieces) {
    if (piece.slice >= views.size() ||
        !FitsView(piece, views[piece.slice].view)) {
      return Internal("the sidecar sent a piece that is out of bounds");
    }
    const PlacedView& to = views[piece.slice];
    if (!IsPackedOnHost(piece, to)) detour.Add(piece, to);
  }
  std::vector<std::byte> packed(detour.size);
  RETURN_IF_ERROR(Gather(detour.views, detour.rows, {packed}));

  std::vector<std::span<std::byte>> targets;
  auto next = detour.pieces.begin();
  for (const Piece& piece : pieces) {
    const PlacedView& to = views[piece.slice];
    const uint64_t size = to.view.element_size;
    targets.emplace_back(IsPackedOnHost(piece, to)
                             ? to.view.data + piece.slice_offset * size
                             : &packed[(next++)->buffer_offset],
                         piece.rows * piece.length * size);
  }
  if (!delta::Apply(code, targets, cpu::DefaultThreads()) || packed.empty()) {
    return absl::OkStatus();
  }
  return Scatter(views, detour.pieces, {packed});
}

}  // namespace unstick::gpu
