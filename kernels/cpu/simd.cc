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

template <Rule kRule, bool kTally>
Tally RoundJob(const PassJob& job, uint64_t tick) {
  using Bits = ServedBits<kRule>;
  Tally tally;
  Dithers dithers(job.key, tick);
  alignas(64) std::byte unstored[2 * kDigestBlock];
  ForEachTile(job, [&](Run tile) HWY_ATTR {
    if (tile.served == nullptr) tile.served = unstored;
    RoundTile<kRule, kTally>(
        job, tile, IsDrawn(kRule) ? dithers.For<sizeof(Bits)>(tile) : nullptr,
        tally);
    if constexpr (kTally) {
      tally.digest.Add(DigestTile<Bits>(tile.served, tile.first, tile.length));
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

template <bool kTally>
Tally AnyJob(const PassJob& job, Draw draw) {
  if (!job.rounded) return KeepJob(job);
  if (job.fp8) {
    return draw.nearest ? RoundJob<Rule::kFp8Nearest, kTally>(job, draw.tick)
                        : RoundJob<Rule::kFp8Drawn, kTally>(job, draw.tick);
  }
  if (draw.fp16) return RoundJob<Rule::kFp16, kTally>(job, draw.tick);
  return draw.nearest ? RoundJob<Rule::kNearest, kTally>(job, draw.tick)
                      : RoundJob<Rule::kDrawn, kTally>(job, draw.tick);
}

Tally Pass(const PassJob& job, Draw draw) { return AnyJob<true>(job, draw); }
Tally Round(const PassJob& job, Draw draw) { return AnyJob<false>(job, draw); }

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
