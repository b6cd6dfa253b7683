// The copies that take slices out of one buffer, whole or in buckets.
#ifndef UNSTICK_MODEL_ROUTES_H_
#define UNSTICK_MODEL_ROUTES_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/core/stream.h"
#include "model/placement.h"

namespace unstick {

struct Want {
  size_t slice;  // The caller's number for it.
  size_t tensor;
  const Region* region;
  const Region* within = nullptr;  // If set, only extents that meet it count.
};

// One for each extent, numbered in order.
std::vector<Want> WantsOf(const Holding& holding);

// A strip of a tensor on its way from a buffer to a slice.
struct Move {
  Strip strip;
  uint64_t element_size = 0;
  Piece piece;                 // Out of the buffer.
  uint64_t bucket_offset = 0;  // Of its packed elements, once it is in one.
  size_t extent = 0;           // The buffer's, in which it lies.

  uint64_t bytes() const { return strip.count() * element_size; }
};

// For each want, whether one extent has all of it.
std::vector<bool> HeldWhole(const Manifest& manifest, const Holding& holding,
                            std::span<const Want> wants);

// Every wanted element that the holding has is in one move, if its extents are
// disjoint. The moves come in the order of the wants.
std::vector<Move> Route(const Manifest& manifest, const Holding& holding,
                        std::span<const Want> wants);

// The moves that lay out `cells`, each of which lies in one of the holding's
// extents. Their bucket offsets ascend.
absl::StatusOr<std::vector<Move>> RouteCells(const Manifest& manifest,
                                             const Holding& holding,
                                             const Holding& cells);

// Bytes of a buffer. No element straddles either end.
struct ByteRange {
  uint64_t offset = 0;
  uint64_t size = 0;

  bool operator==(const ByteRange&) const = default;
};

// The parts of RouteCells' moves that go to this range.
std::vector<Move> MovesInto(std::span<const Move> moves, ByteRange range);

struct Bucket {
  uint64_t size = 0;
  std::vector<Move> moves = {};
};

// Room for any one element, wherever its alignment puts it.
inline constexpr uint64_t kSmallestBucket = 64;

std::vector<Bucket> FillBuckets(std::span<const Move> moves, uint64_t limit);

// The copy out of a bucket that completes the move.
Piece PieceInBucket(const Move& move, uint64_t bucket_start);

}  // namespace unstick

#endif  // UNSTICK_MODEL_ROUTES_H_
