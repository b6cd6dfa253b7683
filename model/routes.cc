#include "model/routes.h"

#include <algorithm>
#include <utility>

#include "model/geometry.h"
#include "model/work_limits.h"

namespace unstick {
namespace {

struct Copy {
  size_t holder;
  const Extent* extent;
};

// For each tensor, sorted by tile.
std::vector<std::vector<Copy>> CopiesOf(const Manifest& manifest,
                                        std::span<const Holding> holdings,
                                        const std::vector<bool>& usable) {
  std::vector<std::vector<Copy>> copies(manifest.tensors().size());
  for (size_t holder = 0; holder < holdings.size(); ++holder) {
    if (!usable[holder]) continue;
    for (const Extent& extent : holdings[holder].extents) {
      copies[extent.tensor].push_back({holder, &extent});
    }
  }
  for (std::vector<Copy>& of_tensor : copies) {
    std::sort(of_tensor.begin(), of_tensor.end(),
              [](auto& a, auto& b) { return a.extent->tile < b.extent->tile; });
  }
  return copies;
}

class Router {
 public:
  Router(const Manifest& manifest, size_t holders, const Receiver& receiver)
      : manifest_(manifest),
        receiver_(receiver),
        moves_(holders),
        load_(holders) {}

  // `copies` are all of the tensor's, sorted by tile, so the whole ones last.
  void Add(const Want& want, std::span<const Copy> copies) {
    const Shape& shape = manifest_.tensors()[want.tensor].shape;
    const uint64_t count = ElementCount(*want.region);
    if (count == 0) return;
    for (const Copy& copy : copies) {
      if (copy.holder != receiver_.holder) continue;
      uint64_t shared = 0;
      for (const Overlap& overlap :
           Overlaps(shape, copy.extent->region, *want.region)) {
        shared += overlap.strip.count();
      }
      if (shared == count) return Take(want, copy);
    }
    while (!copies.empty()) {
      const uint64_t tile = copies.back().extent->tile;
      const auto others = std::partition_point(
          copies.begin(), copies.end(),
          [&](const Copy& copy) { return copy.extent->tile < tile; });
      Take(want, *std::min_element(others, copies.end(), [&](auto& a, auto& b) {
             return Cost(a.holder) < Cost(b.holder);
           }));
      if (tile == kWhole) return;
      copies = {copies.begin(), others};
    }
  }

  std::vector<std::vector<Move>> Finish() && { return std::move(moves_); }

 private:
  std::tuple<bool, uint64_t, uint64_t> Cost(size_t holder) const {
    return {holder != receiver_.holder, load_[holder],
            (holder + receiver_.turn) % load_.size()};
  }

  void Take(const Want& want, const Copy& copy) {
    const Tensor& tensor = manifest_.tensors()[want.tensor];
    const uint64_t size = SizeOf(tensor.served_dtype());
    for (const Overlap& overlap :
         Overlaps(tensor.shape, copy.extent->region, *want.region)) {
      const Piece piece = {
          .slice = want.slice,
          .length = overlap.strip.length,
          .rows = overlap.strip.rows,
          .buffer_offset = copy.extent->offset + overlap.from * size,
          .buffer_stride = overlap.from_stride,
          .slice_offset = overlap.to,
          .slice_stride = overlap.to_stride};
      moves_[copy.holder].push_back({overlap.strip, size, piece});
      load_[copy.holder] += moves_[copy.holder].back().bytes();
    }
  }

  const Manifest& manifest_;
  const Receiver receiver_;
  std::vector<std::vector<Move>> moves_;
  std::vector<uint64_t> load_;
};

Move PartOf(Move move, uint64_t row, uint64_t rows, uint64_t column,
            uint64_t length) {
  move.strip.first += row * move.strip.stride + column;
  move.strip.rows = move.piece.rows = rows;
  move.strip.length = move.piece.length = length;
  move.piece.buffer_offset +=
      (row * move.piece.buffer_stride + column) * move.element_size;
  move.piece.slice_offset += row * move.piece.slice_stride + column;
  return move;
}

std::vector<Bucket> BucketsOf(size_t holder, std::span<const Move> moves,
                              uint64_t limit) {
  std::vector<Bucket> buckets;
  for (const Move& move : moves) {
    const Strip& strip = move.strip;
    for (uint64_t done = 0; done < strip.count();) {
      const uint64_t row = done / strip.length;
      const uint64_t column = done % strip.length;
      const uint64_t first = strip.first + row * strip.stride + column;
      const auto start = [&] {
        return AlignedStart(buckets.back().size, first, move.element_size);
      };
      if (buckets.empty() || start() + move.element_size > limit) {
        buckets.push_back({holder});
      }
      const uint64_t room = (limit - start()) / move.element_size;
      const uint64_t length = std::min(strip.length - column, room);
      const uint64_t rows =
          length < strip.length ? 1 : std::min(strip.rows - row, room / length);
      Move part = PartOf(move, row, rows, column, length);
      part.bucket_offset = start();
      buckets.back().size = part.bucket_offset + part.bytes();
      buckets.back().moves.push_back(part);
      done += rows * length;
    }
  }
  return buckets;
}

}  // namespace

absl::Status CheckRoutable(const Manifest& manifest,
                           std::span<const Holding> holdings,
                           std::span<const Want> wants) {
  const auto copies =
      CopiesOf(manifest, holdings, std::vector<bool>(holdings.size(), true));
  uint64_t pairs = 0;
  for (const Want& want : wants) pairs += copies[want.tensor].size();
  RETURN_IF_ERROR(CheckCount(pairs, "pairs of a slice and a stored shard",
                             kMaxSliceShardPairs));
  uint64_t pieces = 0;
  for (const Want& want : wants) {
    const Shape& shape = manifest.tensors()[want.tensor].shape;
    std::optional<uint64_t> tile;
    for (const Copy& copy : copies[want.tensor]) {
      if (std::exchange(tile, copy.extent->tile) == copy.extent->tile) continue;
      pieces += CountOverlaps(shape, copy.extent->region, *want.region);
    }
    RETURN_IF_ERROR(
        CheckCount(pieces, "pieces of one load", kMaxPiecesPerLoad));
  }
  return absl::OkStatus();
}

std::vector<std::vector<Move>> Route(const Manifest& manifest,
                                     std::span<const Holding> holdings,
                                     const std::vector<bool>& usable,
                                     std::span<const Want> wants,
                                     const Receiver& receiver) {
  const auto copies = CopiesOf(manifest, holdings, usable);
  Router router(manifest, holdings.size(), receiver);
  for (const Want& want : wants) router.Add(want, copies[want.tensor]);
  return std::move(router).Finish();
}

std::vector<Bucket> FillBuckets(std::span<const std::vector<Move>> moves,
                                std::span<const uint64_t> limits,
                                uint64_t turn) {
  std::vector<std::vector<Bucket>> queues;
  size_t longest = 0;
  for (size_t i = 0; i < moves.size(); ++i) {
    const size_t holder = (i + turn % moves.size()) % moves.size();
    queues.push_back(BucketsOf(holder, moves[holder], limits[holder]));
    longest = std::max(longest, queues.back().size());
  }
  std::vector<Bucket> buckets;
  for (size_t round = 0; round < longest; ++round) {
    for (std::vector<Bucket>& queue : queues) {
      if (round < queue.size()) buckets.push_back(std::move(queue[round]));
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
