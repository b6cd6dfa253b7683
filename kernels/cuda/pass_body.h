// What one thread block of the fused pass does.
#ifndef UNSTICK_KERNELS_CUDA_PASS_BODY_H_
#define UNSTICK_KERNELS_CUDA_PASS_BODY_H_

#include <cstdint>

#include "kernels/cuda/whole_groups.h"

namespace unstick::cuda {

// Which of a thread's groups its tally has.
enum class Done : uint8_t { kNone, kWholeOnes, kAll };

struct PassTile {
  PassJob job;
  uint64_t number;  // From the job's first.
  Tally* total;     // The job's.
};

// A block's shared memory, which starts with any content. What a later step
// needs waits here, since the loops need every register.
struct PassScratch {
  PassTile tile;
  uint64_t block_weights[kMostBlocksOfTile];
  Tally tallies[kThreadsPerTile];
  Done done[kThreadsPerTile];
};

UNSTICK_HD void PassElements(const PassJob& job, Draw draw, const Run& group,
                             Tally& tally) {
  const PhiloxWords dithers =
      job.rounded && !draw.nearest
          ? DitherBlock(job.key, draw.tick, group.first / 8)
          : PhiloxWords{};
  // As one number, since a computed index would move the words to memory.
  Uint128 left = 0;
  UNSTICK_UNROLL
  for (uint32_t i = 0; i < 4; ++i) left |= Uint128{dithers.word[i]} << 32 * i;
  left >>= 16 * (group.first % 8);
  UNSTICK_ROLLED
  for (uint64_t i = 0; i < group.length; ++i, left >>= 16) {
    const uint64_t bits = job.rounded
                              ? RoundElement(job, group, i, draw,
                                             static_cast<uint16_t>(left), tally)
                              : KeepElement(group, i, job.dtype, tally);
    tally.digest.Add(DigestTerm(bits, group.first + i));
  }
}

template <typename Walk>
UNSTICK_HD bool PassWholeGroups(const PassJob& job, Draw draw, const Walk& walk,
                                Tally& tally) {
  if (!job.rounded) {
    return SizeOf(job.dtype) == 2
               ? WholeGroups<Rule::kKept>(job, 0).Run(walk, tally)
               : WholeGroups<Rule::kKeptBytes>(job, 0).Run(walk, tally);
  }
  if (job.fp8) {
    return draw.nearest
               ? WholeGroups<Rule::kFp8Nearest>(job, 0).Run(walk, tally)
               : WholeGroups<Rule::kFp8Drawn>(job, draw.tick).Run(walk, tally);
  }
  if (draw.fp16) return WholeGroups<Rule::kFp16>(job, 0).Run(walk, tally);
  return draw.nearest
             ? WholeGroups<Rule::kNearest>(job, 0).Run(walk, tally)
             : WholeGroups<Rule::kDrawn>(job, draw.tick).Run(walk, tally);
}

// Element by element: the ends of rows, and what the loops above could not do.
UNSTICK_HD void PassRest(const PassTile& tile, Draw draw, uint32_t thread,
                         Done done, Tally& tally) {
  const PassJob& job = tile.job;
  const bool has_ends = (job.strip.first | job.strip.length) % 8 != 0;
  if (done == Done::kAll || (done == Done::kWholeOnes && !has_ends)) return;
  AnyGroups groups(job, tile.number, thread);
  Tally rest;
  UNSTICK_ROLLED
  for (uint32_t i = GroupsPerThread(job); i > 0; --i) {
    const auto [row, column, length] = groups.Next(job.strip);
    if (length == 0 || (length == 8 && done == Done::kWholeOnes)) continue;
    PassElements(job, draw, RunOf(job, row, column, length), rest);
  }
  tally.Merge(rest);
}

// Whoever wraps the digest's low word carries, so the order does not matter.
UNSTICK_HD void MergeAtomically(Tally& total, const Tally& part) {
  const auto add = [](uint64_t& sum, uint64_t term) {
    if (term != 0) AtomicAdd(sum, term);
  };
  const uint64_t before = AtomicAdd(total.digest.low, part.digest.low);
  const uint64_t carry = before + part.digest.low < before ? 1 : 0;
  add(total.digest.high, part.digest.high + carry);
  add(total.changed, part.changed);
  add(total.on_grid, part.on_grid);
  add(total.saturated, part.saturated);
  add(total.non_finite, part.non_finite);
  if (part.non_finite != 0)
    AtomicMin(total.first_non_finite, part.first_non_finite);
}

// Folds the first kFrom tallies into the first kTo.
template <uint32_t kFrom, uint32_t kTo>
UNSTICK_HD void Fold(Tally* tallies) {
  InEachThread([&](uint32_t thread) {
    if (thread >= kTo) return;
    Tally sum = tallies[thread];
    for (uint32_t i = kTo; i < kFrom; i += kTo) sum.Merge(tallies[thread + i]);
    tallies[thread] = sum;
  });
}

UNSTICK_HD void PassBlock(const PassTile& tile, Draw draw,
                          const LaneWeights& table, PassScratch& scratch) {
  const Place start = StartOfTile(tile.job, tile.number);
  InEachThread([&](uint32_t thread) {
    if (thread == 0) scratch.tile = tile;
    if (thread >= kMostBlocksOfTile) return;
    scratch.block_weights[thread] =
        BlockWeight(start.index / kDigestBlock + thread);
  });
  InEachThread([&](uint32_t thread) {
    const PassJob& job = tile.job;
    Tally tally;
    Done done = Done::kNone;
    if (IsAligned(job) && start.whole) {
      const StraightWalk walk(start, thread, table, scratch.block_weights);
      if (PassWholeGroups(job, draw, walk, tally)) done = Done::kAll;
    } else if (IsAligned(job)) {
      const RowWalk walk(job, tile.number, thread, table);
      if (PassWholeGroups(job, draw, walk, tally)) done = Done::kWholeOnes;
    }
    scratch.tallies[thread] = tally;
    scratch.done[thread] = done;
  });
  InEachThread([&](uint32_t thread) {
    PassRest(scratch.tile, draw, thread, scratch.done[thread],
             scratch.tallies[thread]);
  });
  Fold<kThreadsPerTile, 32>(scratch.tallies);
  Fold<32, 4>(scratch.tallies);
  Fold<4, 1>(scratch.tallies);
  InEachThread([&](uint32_t thread) {
    if (thread == 0) MergeAtomically(*scratch.tile.total, scratch.tallies[0]);
  });
}

}  // namespace unstick::cuda

#endif  // UNSTICK_KERNELS_CUDA_PASS_BODY_H_
