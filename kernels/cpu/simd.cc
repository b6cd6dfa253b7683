// A job is cut into tiles, one for each block of the digest. A tile's dithers
// and results stay in the L1 cache, so memory is crossed once.
#include "kernels/cpu/simd.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "kernels/cpu/digest-inl.h"
#include "kernels/cpu/dither-inl.h"
#include "kernels/cpu/round-inl.h"

HWY_BEFORE_NAMESPACE();
namespace unstick::cpu::HWY_NAMESPACE {

template <typename Visit>
HWY_INLINE void ForEachTile(const PassJob& job, const Visit& visit) {
  for (uint64_t row = 0; row < job.strip.rows; ++row) {
    const uint64_t first = job.strip.first + row * job.strip.stride;
    for (uint64_t column = 0; column < job.strip.length;) {
      const uint64_t length =
          std::min(job.strip.length - column,
                   kDigestBlock - (first + column) % kDigestBlock);
      visit(RunOf(job, row, column, length));
      column += length;
    }
  }
}

template <bool kNearest, bool kTally>
Tally RoundJob(const PassJob& job, uint64_t tick) {
  Tally tally;
  Dithers dithers(job.key, tick);
  alignas(64) std::byte unstored[2 * kDigestBlock];
  ForEachTile(job, [&](Run tile) HWY_ATTR {
    if (tile.served == nullptr) tile.served = unstored;
    RoundTile<kNearest, kTally>(tile, kNearest ? nullptr : dithers.For(tile),
                                tally);
    if constexpr (kTally) {
      tally.digest.Add(DigestTile16(tile.served, tile.first, tile.length));
    }
  });
  return tally;
}

Tally KeepJob(const PassJob& job) {
  Tally tally;
  ForEachTile(
      job, [&](const Run& tile) HWY_ATTR { KeepTile(tile, job.dtype, tally); });
  return tally;
}

Tally Pass(const PassJob& job, Draw draw) {
  if (!job.rounded) return KeepJob(job);
  return draw.nearest ? RoundJob<true, true>(job, draw.tick)
                      : RoundJob<false, true>(job, draw.tick);
}

Tally Round(const PassJob& job, Draw draw) {
  if (!job.rounded) return KeepJob(job);
  return draw.nearest ? RoundJob<true, false>(job, draw.tick)
                      : RoundJob<false, false>(job, draw.tick);
}

const char* Target() { return hwy::TargetName(HWY_TARGET); }

}  // namespace unstick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace unstick::cpu {

HWY_EXPORT(Pass);
HWY_EXPORT(Round);
HWY_EXPORT(Target);

Tally SimdPass(const PassJob& job, Draw draw) {
  return HWY_DYNAMIC_DISPATCH(Pass)(job, draw);
}

void SimdRound(const PassJob& job, Draw draw) {
  HWY_DYNAMIC_DISPATCH(Round)(job, draw);
}

const char* SimdTarget() { return HWY_DYNAMIC_DISPATCH(Target)(); }

}  // namespace unstick::cpu
#endif
