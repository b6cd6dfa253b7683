#include "model/routes.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <utility>

#include "model/geometry.h"
#include "model/work_limits.h"

namespace unstick {
namespace {

using ExtentsByTensor =
    absl::flat_hash_map<size_t, absl::InlinedVector<uint32_t, 2>>;

// Only of the wanted tensors, so that a small load takes little memory.
ExtentsByTensor ExtentsFor(const Holding& holding,
                           std::span<const Want> wants) {
  ExtentsByTensor found;
  found.reserve(wants.size());
  for (const Want& want : wants) found.try_emplace(want.tensor);
  for (uint32_t i = 0; i < holding.extents.size(); ++i) {
    const auto entry = found.find(holding.extents[i].tensor);
    if (entry != found.end()) entry->second.push_back(i);
  }
  return found;
}

// The most of a move, from its `done`th element on, that is one strip of at
// most `room` elements.
Move PartOf(Move move, uint64_t done, uint64_t room) {
  const Strip whole = move.strip;
  const uint64_t row = done / whole.length;
  const uint64_t column = done % whole.length;
  const uint64_t length = std::min(whole.length - column, room);
  move.strip.first += row * whole.stride + column;
  move.strip.length = move.piece.length = length;
  move.strip.rows = move.piece.rows =
      length < whole.length ? 1 : std::min(whole.rows - row, room / length);
  move.piece.buffer_offset +=
      (row * move.piece.buffer_stride + column) * move.element_size;
  move.piece.slice_offset += row * move.piece.slice_stride + column;
  move.bucket_offset += done * move.element_size;
  return move;
}

}  // namespace

std::vector<Want> WantsOf(const Holding& holding) {
  std::vector<Want> wants;
  wants.reserve(holding.extents.size());
  for (const Extent& extent : holding.extents) {
    wants.push_back({wants.size(), extent.tensor, &extent.region});
  }
  return wants;
}

absl::Status CheckRoutable(const Manifest& manifest,
                           std::span<const Holding* const> holdings,
                           std::span<const Want> wants) {
  uint64_t pairs = 0;
  uint64_t pieces = 0;
  for (const Holding* holding : holdings) {
    const ExtentsByTensor extents = ExtentsFor(*holding, wants);
    for (const Want& want : wants) pairs += extents.at(want.tensor).size();
    RETURN_IF_ERROR(CheckCount(pairs, "pairs of a slice and a stored shard",
                               kMaxSliceShardPairs));
    for (const Want& want : wants) {
      const Shape& shape = manifest.tensors()[want.tensor].shape;
      for (const uint32_t i : extents.at(want.tensor)) {
        pieces +=
            CountOverlaps(shape, holding->extents[i].region, *want.region);
      }
      RETURN_IF_ERROR(
          CheckCount(pieces, "pieces of one load", kMaxPiecesPerLoad));
    }
  }
  return absl::OkStatus();
}

std::vector<bool> HeldWhole(const Manifest& manifest, const Holding& holding,
                            std::span<const Want> wants) {
  const ExtentsByTensor extents = ExtentsFor(holding, wants);
  std::vector<bool> held;
  for (const Want& want : wants) {
    const Shape& shape = manifest.tensors()[want.tensor].shape;
    const auto has_all = [&](uint32_t i) {
      return Contains(shape, holding.extents[i].region, *want.region);
    };
    held.push_back(ElementCount(*want.region) == 0 ||
                   std::ranges::any_of(extents.at(want.tensor), has_all));
  }
  return held;
}

std::vector<Move> Route(const Manifest& manifest, const Holding& holding,
                        std::span<const Want> wants) {
  const ExtentsByTensor extents = ExtentsFor(holding, wants);
  std::vector<Move> moves;
  for (const Want& want : wants) {
    const Tensor& tensor = manifest.tensors()[want.tensor];
    const uint64_t size = SizeOf(tensor.served_dtype());
    for (const uint32_t i : extents.at(want.tensor)) {
      const Extent& extent = holding.extents[i];
      if (want.within != nullptr &&
          CountOverlaps(tensor.shape, extent.region, *want.within) == 0) {
        continue;
      }
      for (const Overlap& overlap :
           Overlaps(tensor.shape, extent.region, *want.region)) {
        const Piece piece = {
            .slice = want.slice,
            .length = overlap.strip.length,
            .rows = overlap.strip.rows,
            .buffer_offset = extent.offset + overlap.from * size,
            .buffer_stride = overlap.from_stride,
            .slice_offset = overlap.to,
            .slice_stride = overlap.to_stride};
        moves.push_back({overlap.strip, size, piece, 0, i});
      }
    }
  }
  return moves;
}

absl::StatusOr<std::vector<Move>> RouteCells(const Manifest& manifest,
                                             const Holding& holding,
                                             const Holding& cells) {
  const std::vector<Want> wants = WantsOf(cells);
  const Holding* const only[] = {&holding};
  RETURN_IF_ERROR(CheckRoutable(manifest, only, wants));
  std::vector<Move> moves = Route(manifest, holding, wants);
  std::vector<uint64_t> done(wants.size());
  bool in_order = true;
  for (Move& move : moves) {
    const size_t cell = move.piece.slice;
    in_order &= move.piece.slice_offset == done[cell];
    move.bucket_offset =
        cells.extents[cell].offset + done[cell] * move.element_size;
    done[cell] += move.strip.count();
  }
  for (const Want& want : wants) {
    in_order &= done[want.slice] == ElementCount(*want.region);
  }
  if (!in_order) return Internal("a schedule does not fit the buffer it names");
  return moves;
}

std::vector<Move> MovesInto(std::span<const Move> moves, ByteRange range) {
  const uint64_t end = range.offset + range.size;
  std::vector<Move> parts;
  auto move = std::ranges::partition_point(moves, [&](const Move& one) {
    return one.bucket_offset + one.bytes() <= range.offset;
  });
  for (; move != moves.end() && move->bucket_offset < end; ++move) {
    const auto elements_before = [&](uint64_t offset) {
      return (std::clamp(offset, move->bucket_offset,
                         move->bucket_offset + move->bytes()) -
              move->bucket_offset) /
             move->element_size;
    };
    const uint64_t last = elements_before(end);
    for (uint64_t done = elements_before(range.offset); done < last;) {
      done +=
          parts.emplace_back(PartOf(*move, done, last - done)).strip.count();
    }
  }
  return parts;
}

std::vector<Bucket> FillBuckets(std::span<const Move> moves, uint64_t limit) {
  std::vector<Bucket> buckets;
  for (const Move& move : moves) {
    for (uint64_t done = 0; done < move.strip.count();) {
      const uint64_t first = PartOf(move, done, 1).strip.first;
      const auto start = [&] {
        return AlignedStart(buckets.back().size, first, move.element_size);
      };
      if (buckets.empty() || start() + move.element_size > limit) {
        buckets.emplace_back();
      }
      Move part = PartOf(move, done, (limit - start()) / move.element_size);
      part.bucket_offset = start();
      buckets.back().size = part.bucket_offset + part.bytes();
      buckets.back().moves.push_back(part);
      done += part.strip.count();
    }
  }
  return buckets;
}

Piece PieceInBucket(const Move& move, uint64_t bucket_start) {
  Piece piece = move.piece;
  piece.buffer_offset = bucket_start + move.bucket_offset;
  piece.buffer_stride = piece.length;
  return piece;
}

}  // namespace unstick
