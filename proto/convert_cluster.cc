#include "proto/convert_cluster.h"

#include <bit>
#include <utility>
#include <vector>

#include "model/limits.h"

namespace unstick {

v1::Holding ToProto(const Holding& holding) {
  v1::Holding message;
  for (const Extent& extent : holding.extents) {
    v1::Extent& out = *message.add_extents();
    out.set_tensor(extent.tensor);
    if (extent.tile == kWhole) continue;
    out.set_tile(extent.tile);
    SetRegion(extent.region, *out.mutable_part());
  }
  return message;
}

absl::StatusOr<Holding> FromProto(const v1::Holding& message,
                                  const Manifest& manifest) {
  std::vector<Extent> extents;
  uint64_t bytes = 0;
  for (const v1::Extent& in : message.extents()) {
    if (in.tensor() >= manifest.tensors().size()) {
      return Internal("an extent has no tensor");
    }
    const Tensor& tensor = manifest.tensors()[in.tensor()];
    Shard shard = {tensor.name, tensor.dtype, tensor.shape,
                   RegionOf(in.part(), tensor.shape)};
    RETURN_IF_ERROR(CheckRegion(shard));
    if (ElementCount(shard.region) == 0) return Internal("an extent is empty");
    // Extents that repeat could make the holding's size wrap around.
    bytes += ElementCount(shard.region) * SizeOf(tensor.served_dtype());
    if (bytes > kMaxModelBytes) return Internal("the extents are too large");
    extents.push_back({in.tensor(), std::move(shard.region),
                       in.has_tile() ? in.tile() : kWhole});
  }
  return LayOut(manifest, std::move(extents));
}

v1::Move ToProto(const Move& move) {
  v1::Move message;
  message.set_first(move.strip.first);
  message.set_stride(move.strip.stride);
  message.set_element_size(move.element_size);
  message.set_bucket_offset(move.bucket_offset);
  *message.mutable_source() =
      ToProto(Piece{.length = move.piece.length,
                    .rows = move.piece.rows,
                    .buffer_offset = move.piece.buffer_offset,
                    .buffer_stride = move.piece.buffer_stride});
  return message;
}

absl::StatusOr<Move> FromProto(const v1::Move& message, uint64_t buffer_size,
                               uint64_t bucket_size) {
  Piece piece = FromProto(message.source());
  piece.slice_offset = 0;
  piece.slice_stride = piece.length;
  const uint64_t size = message.element_size();
  if (size > 8 || !std::has_single_bit(size) ||
      message.bucket_offset() > bucket_size ||
      !PieceFits(piece, buffer_size,
                 (bucket_size - message.bucket_offset()) / size, size)) {
    return Invalid("a move is out of bounds");
  }
  return Move{{message.first(), piece.length, piece.rows, message.stride()},
              size,
              piece,
              message.bucket_offset()};
}

}  // namespace unstick
