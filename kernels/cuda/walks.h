// Which elements of a job a thread takes, and in what order.
//
// A group is the up to eight elements of a row that share one Philox block.
// Neighbouring threads take neighbouring groups, so a warp's accesses coalesce.
#ifndef UNSTICK_KERNELS_CUDA_WALKS_H_
#define UNSTICK_KERNELS_CUDA_WALKS_H_

#include <cstdint>

#include "kernels/cuda/instructions.h"

namespace unstick::cuda {

// A tile must be long enough to repay finding its job and adding up its tally.
inline constexpr uint32_t kRoundedGroupsPerThread = 16;
inline constexpr uint32_t kKeptGroupsPerThread = 32;
// From one group of a thread to its next, within a row.
inline constexpr uint32_t kElementsPerStep = 8 * kThreadsPerTile;
static_assert(kElementsPerStep % kDigestBlock == 0);
inline constexpr uint32_t kMostBlocksOfTile =
    kKeptGroupsPerThread * kElementsPerStep / kDigestBlock + 1;

UNSTICK_HD uint32_t GroupsPerThread(const PassJob& job) {
  return job.rounded ? kRoundedGroupsPerThread : kKeptGroupsPerThread;
}

UNSTICK_HD uint64_t GroupsPerRow(const Strip& strip) {
  const bool rows_alike = strip.rows == 1 || strip.stride % 8 == 0;
  return CeilDiv((rows_alike ? strip.first % 8 : 7) + strip.length, 8);
}

inline uint64_t PassTiles(const PassJob& job) {
  return CeilDiv(GroupsPerRow(job.strip) * job.strip.rows,
                 uint64_t{kThreadsPerTile} * GroupsPerThread(job));
}

// Whether every whole group of the job can be moved in accesses of 16 bytes, or
// of 8 where that is all of it.
UNSTICK_HD bool IsAligned(const PassJob& job) {
  const uint64_t skip = job.strip.first % 8;
  const auto fits = [&](const std::byte* first, uint64_t size,
                        uint64_t stride) {
    uint64_t bits = reinterpret_cast<uintptr_t>(first) - skip * size;
    if (job.strip.rows > 1) bits |= size * stride;
    return first == nullptr || (bits & (size == 1 ? 7 : 15)) == 0;
  };
  const uint64_t size = ServedSize(job);
  return size <= 2 && (job.strip.rows == 1 || job.strip.stride % 8 == 0) &&
         fits(job.source, SizeOf(job.dtype), job.source_stride) &&
         fits(job.served, size, job.served_stride) &&
         fits(job.previous, size, job.served_stride);
}

// A group's row, its first column and its length, which is 0 past the end.
struct Group {
  uint64_t row;
  uint64_t column;
  uint32_t length;
};

UNSTICK_HD Group GroupAt(const Strip& strip, uint64_t row, uint64_t in_row) {
  const uint64_t skip = (strip.first + row * strip.stride) % 8;
  const uint64_t begin = in_row == 0 ? 0 : 8 * in_row - skip;
  const uint64_t block_end = 8 * in_row + 8 - skip;
  const uint64_t end = block_end < strip.length ? block_end : strip.length;
  return {row, begin, row < strip.rows && begin < end ? Low32(end - begin) : 0};
}

// Where a whole group lies, in elements: in its tensor, and from the job's
// pointers.
struct Place {
  uint64_t index;
  uint64_t source;
  uint64_t served;
  bool whole = true;
};

UNSTICK_HD Place PlaceOf(const PassJob& job, const Group& group) {
  return {job.strip.first + group.row * job.strip.stride + group.column,
          group.row * job.source_stride + group.column,
          group.row * job.served_stride + group.column, group.length == 8};
}

// One thread's groups of any tile.
class AnyGroups {
 public:
  UNSTICK_HD AnyGroups(const PassJob& job, uint64_t tile, uint32_t thread)
      : per_row_(GroupsPerRow(job.strip)) {
    const uint64_t first =
        tile * kThreadsPerTile * GroupsPerThread(job) + thread;
    row_ = first / per_row_;
    in_row_ = first % per_row_;
    const bool is_short = per_row_ <= kThreadsPerTile;
    row_step_ = is_short ? kThreadsPerTile / Low32(per_row_) : 0;
    in_row_step_ = kThreadsPerTile - row_step_ * Low32(per_row_);
  }

  UNSTICK_HD Group Next(const Strip& strip) {
    const Group group = GroupAt(strip, row_, in_row_);
    row_ += row_step_;
    in_row_ += in_row_step_;
    if (in_row_ >= per_row_) {
      in_row_ -= per_row_;
      ++row_;
    }
    return group;
  }

 private:
  uint64_t per_row_;
  uint64_t row_;
  uint64_t in_row_;
  uint32_t row_step_;
  uint32_t in_row_step_;
};

// The place of a tile's first group, which is `whole` only if the tile is
// straight: it has all its groups, they are whole, and they lie in one row.
UNSTICK_HD Place StartOfTile(const PassJob& job, uint64_t tile) {
  const uint64_t groups = uint64_t{kThreadsPerTile} * GroupsPerThread(job);
  const uint64_t per_row = GroupsPerRow(job.strip);
  const Group first =
      GroupAt(job.strip, tile * groups / per_row, tile * groups % per_row);
  Place start = PlaceOf(job, first);
  start.whole &= first.column + 8 * groups <= job.strip.length;
  return start;
}

// The two walks over an aligned job. Next gives the place of each group in
// turn, and Term what that group adds to the digest.

struct LaneWeightsOfGroup {
  UNSTICK_HD LaneWeightsOfGroup(const LaneWeights& table, uint64_t index)
      : halves{LoadQuad(table.weight + index % kDigestBlock),
               LoadQuad(table.weight + index % kDigestBlock + 4)} {
    UNSTICK_UNROLL
    for (uint32_t lane = 0; lane < 8; ++lane) sum += (*this)[lane];
  }

  UNSTICK_HD uint32_t operator[](uint32_t lane) const {
    return halves[lane / 4].word[lane % 4];
  }
  UNSTICK_HD uint64_t Weigh(const Quad& bits) const {
    uint64_t total = sum;  // The "+ 1" of each element.
    UNSTICK_UNROLL
    for (uint32_t i = 0; i < 4; ++i) {
      total += WideProduct(bits.word[i] & 0xFFFF, (*this)[2 * i]);
      total += WideProduct(bits.word[i] >> 16, (*this)[2 * i + 1]);
    }
    return total;
  }

  Quad halves[2];
  uint64_t sum = 0;
};

// The hot path. All of a thread's groups have the same lanes, and the block has
// worked out its tile's block weights beforehand.
class StraightWalk {
 public:
  // `block_weights` start with that of the tile's first element.
  UNSTICK_HD StraightWalk(const Place& start, uint32_t thread,
                          const LaneWeights& table,
                          const uint64_t* block_weights)
      : next_{start.index + 8 * thread, start.source + 8 * thread,
              start.served + 8 * thread},
        lanes_(table, next_.index),
        block_weight_(block_weights + (next_.index / kDigestBlock -
                                       start.index / kDigestBlock)) {}

  UNSTICK_HD Place Next() {
    const Place place = next_;
    next_ = {place.index + kElementsPerStep, place.source + kElementsPerStep,
             place.served + kElementsPerStep};
    return place;
  }
  UNSTICK_HD Uint128 Term(const Place& /*place*/, const Quad& bits) {
    const uint64_t weight = *block_weight_;
    block_weight_ += kElementsPerStep / kDigestBlock;
    return Uint128{lanes_.Weigh(bits)} * weight;
  }

 private:
  Place next_;
  LaneWeightsOfGroup lanes_;
  const uint64_t* block_weight_;
};

// For a job's last tile, and for short rows, as of a matrix cut by columns.
class RowWalk {
 public:
  UNSTICK_HD RowWalk(const PassJob& job, uint64_t tile, uint32_t thread,
                     const LaneWeights& table)
      : job_(job), groups_(job, tile, thread), table_(table) {}

  UNSTICK_HD Place Next() { return PlaceOf(job_, groups_.Next(job_.strip)); }
  UNSTICK_HD Uint128 Term(const Place& place, const Quad& bits) const {
    return Uint128{LaneWeightsOfGroup(table_, place.index).Weigh(bits)} *
           BlockWeight(place.index / kDigestBlock);
  }

 private:
  const PassJob& job_;
  AnyGroups groups_;
  const LaneWeights& table_;
};

}  // namespace unstick::cuda

#endif  // UNSTICK_KERNELS_CUDA_WALKS_H_
