// What one thread of the fused pass does. It is plain C++, so the tests also
// run it on the host, under the sanitizers.
//
// A group is the up to eight elements of a row that share one Philox block.
#ifndef UNSTICK_KERNELS_CUDA_PASS_BODY_H_
#define UNSTICK_KERNELS_CUDA_PASS_BODY_H_

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/launch.h"

namespace unstick::cuda {

inline constexpr uint32_t kGroupsPerThread = 16;
inline constexpr uint32_t kGroupsPerTile = kThreadsPerTile * kGroupsPerThread;

UNSTICK_HD uint64_t GroupsPerRow(const Strip& strip) {
  const bool rows_alike = strip.rows == 1 || strip.stride % 8 == 0;
  return CeilDiv((rows_alike ? strip.first % 8 : 7) + strip.length, 8);
}

inline uint64_t PassTiles(const PassJob& job) {
  return CeilDiv(GroupsPerRow(job.strip) * job.strip.rows, kGroupsPerTile);
}

// On the host the typed access lets UBSan check the alignment.
UNSTICK_HD Quad LoadQuad(const void* from) {
#ifdef __CUDA_ARCH__
  const uint4 value = __ldg(static_cast<const uint4*>(from));
  return {{value.x, value.y, value.z, value.w}};
#else
  return *static_cast<const Quad*>(from);
#endif
}

UNSTICK_HD void StoreQuad(const Quad& value, void* to) {
#ifdef __CUDA_ARCH__
  __stwb(static_cast<uint4*>(to), make_uint4(value.word[0], value.word[1],
                                             value.word[2], value.word[3]));
#else
  *static_cast<Quad*>(to) = value;
#endif
}

UNSTICK_HD uint32_t HalfOf(const Quad& quad, uint32_t lane) {
  return (quad.word[lane / 2] >> (16 * (lane % 2))) & 0xFFFF;
}

UNSTICK_HD bool IsWholeAndAligned(const Run& group) {
  const uintptr_t addresses = reinterpret_cast<uintptr_t>(group.source) |
                              reinterpret_cast<uintptr_t>(group.served) |
                              reinterpret_cast<uintptr_t>(group.previous);
  return group.length == 8 && addresses % 16 == 0;
}

// Stores and digests a whole group of 16-bit results.
UNSTICK_HD void ServeGroup(const Run& group, const Quad& served,
                           const LaneWeights& table, Tally& tally) {
  if (group.served != nullptr) StoreQuad(served, group.served);
  const uint32_t* from = table.weight + group.first % kDigestBlock;
  const Quad weights[2] = {LoadQuad(from), LoadQuad(from + 4)};
  uint64_t sum = 0;
  UNSTICK_UNROLL
  for (uint32_t lane = 0; lane < 8; ++lane) {
    sum +=
        uint64_t{HalfOf(served, lane) + 1} * weights[lane / 4].word[lane % 4];
  }
  tally.digest.Add(Uint128{sum} * BlockWeight(group.first / kDigestBlock));
}

// The 16-byte path. Returns false, having done nothing, if a value is near
// overflow or not finite.
template <bool kFp16>
UNSTICK_HD bool RoundWholeGroup(const Run& group, bool nearest,
                                const PhiloxWords& dithers,
                                const LaneWeights& table, Tally& tally) {
  const Quad masters[2] = {LoadQuad(group.source), LoadQuad(group.source + 16)};
  const bool compare = group.previous != nullptr;
  const Quad previous = compare ? LoadQuad(group.previous) : Quad{};
  Quad served = {};
  uint32_t largest = 0;
  uint32_t on_grid = 0;
  uint32_t changed = 0;
  UNSTICK_UNROLL
  for (uint32_t lane = 0; lane < 8; ++lane) {
    const uint32_t bits = masters[lane / 4].word[lane % 4];
    const uint32_t magnitude = bits & kFp32Magnitude;
    const uint32_t result =
        kFp16 ? RoundOrdinaryToFp16(bits)
              : RoundOrdinary(bits, nearest ? NearestDither(bits)
                                            : DitherAt(dithers, lane));
    served.word[lane / 2] |= result << (16 * (lane % 2));
    largest = magnitude > largest ? magnitude : largest;
    on_grid += IsOnGrid(bits) ? 1 : 0;
    changed += result != HalfOf(previous, lane) ? 1 : 0;
  }
  if (largest > (kFp16 ? kLargestOrdinaryFp16 : kLargestOrdinary)) return false;
  tally.on_grid += on_grid;
  tally.changed += compare ? changed : 0;
  ServeGroup(group, served, table, tally);
  return true;
}

UNSTICK_HD void RoundGroupToBf16(const Run& group, uint64_t key, Draw draw,
                                 const LaneWeights& table, Tally& tally) {
  const PhiloxWords dithers =
      draw.nearest ? PhiloxWords{}
                   : DitherBlock(key, draw.tick, group.first / 8);
  if (IsWholeAndAligned(group) &&
      RoundWholeGroup<false>(group, draw.nearest, dithers, table, tally)) {
    return;
  }
  // Unrolled over lanes, since a computed index would move `dithers` to memory.
  UNSTICK_UNROLL
  for (uint32_t lane = 0; lane < 8; ++lane) {
    const uint64_t i = lane - group.first % 8;
    if (i >= group.length) continue;
    const uint16_t bits = RoundElement(group, i, {.nearest = draw.nearest},
                                       DitherAt(dithers, lane), tally);
    tally.digest.Add(DigestTerm(bits, group.first + i));
  }
}

UNSTICK_HD void RoundGroupToFp16(const Run& group, const LaneWeights& table,
                                 Tally& tally) {
  if (IsWholeAndAligned(group) &&
      RoundWholeGroup<true>(group, true, {}, table, tally)) {
    return;
  }
#ifdef __CUDA_ARCH__
#pragma unroll 1  // More would spill registers.
#endif
  for (uint64_t i = 0; i < group.length; ++i) {
    const uint16_t bits =
        RoundElement(group, i, {.nearest = true, .fp16 = true}, 0, tally);
    tally.digest.Add(DigestTerm(bits, group.first + i));
  }
}

UNSTICK_HD void KeepGroup(const Run& group, Dtype dtype,
                          const LaneWeights& table, Tally& tally) {
  if (SizeOf(dtype) == 2 && IsWholeAndAligned(group)) {
    const Quad bits = LoadQuad(group.source);
    UNSTICK_UNROLL
    for (uint32_t lane = 0; lane < 8; ++lane) {
      if (IsNan(dtype, HalfOf(bits, lane))) {
        tally.NoteNonFinite(group.first + lane);
      }
    }
    ServeGroup(group, bits, table, tally);
    return;
  }
  for (uint64_t i = 0; i < group.length; ++i) {
    const uint64_t bits = KeepElement(group, i, dtype, tally);
    tally.digest.Add(DigestTerm(bits, group.first + i));
  }
}

// Neighbouring threads take neighbouring groups, so a warp's accesses coalesce.
template <bool kFp16>
UNSTICK_HD Tally PassLoop(const PassJob& job, Draw draw, uint64_t tile,
                          uint32_t thread, const LaneWeights& table) {
  const Strip& strip = job.strip;
  const uint64_t per_row = GroupsPerRow(strip);
  const uint64_t start = tile * kGroupsPerTile + thread;
  uint64_t row = start / per_row;
  uint64_t in_row = start % per_row;
  const uint64_t row_step = kThreadsPerTile / per_row;
  const uint64_t in_row_step = kThreadsPerTile % per_row;

  Tally tally;
  for (uint32_t i = 0; i < kGroupsPerThread && row < strip.rows; ++i) {
    const uint64_t skip = (strip.first + row * strip.stride) % 8;
    const uint64_t begin = in_row == 0 ? 0 : 8 * in_row - skip;
    const uint64_t block_end = 8 * in_row + 8 - skip;
    const uint64_t end = block_end < strip.length ? block_end : strip.length;
    if (begin < end) {
      const Run group = RunOf(job, row, begin, end - begin);
      if (kFp16) {
        RoundGroupToFp16(group, table, tally);
      } else if (job.rounded) {
        RoundGroupToBf16(group, job.key, draw, table, tally);
      } else {
        KeepGroup(group, job.dtype, table, tally);
      }
    }
    row += row_step;
    in_row += in_row_step;
    if (in_row >= per_row) {
      in_row -= per_row;
      ++row;
    }
  }
  return tally;
}

// `tile` counts from the job's first. Rounding to fp16 has a loop of its own,
// so that the other modes pay nothing for it.
UNSTICK_HD Tally PassBody(const PassJob& job, Draw draw, uint64_t tile,
                          uint32_t thread, const LaneWeights& table) {
  return job.rounded && draw.fp16
             ? PassLoop<true>(job, draw, tile, thread, table)
             : PassLoop<false>(job, draw, tile, thread, table);
}

}  // namespace unstick::cuda

#endif  // UNSTICK_KERNELS_CUDA_PASS_BODY_H_
