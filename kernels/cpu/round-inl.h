// Rounds and counts one tile. Compiled once per Highway target.
#if defined(UNSTICK_KERNELS_CPU_ROUND_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef UNSTICK_KERNELS_CPU_ROUND_INL_H_
#undef UNSTICK_KERNELS_CPU_ROUND_INL_H_
#else
#define UNSTICK_KERNELS_CPU_ROUND_INL_H_
#endif

#include <hwy/highway.h>

#include <type_traits>

#include "kernels/core/pass.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace unstick::cpu::HWY_NAMESPACE {

// Each has a loop of its own.
enum class Rule : uint8_t { kDrawn, kNearest, kFp16, kFp8Drawn, kFp8Nearest };

constexpr bool IsDrawn(Rule rule) {
  return rule == Rule::kDrawn || rule == Rule::kFp8Drawn;
}
constexpr bool IsFp8(Rule rule) {
  return rule == Rule::kFp8Drawn || rule == Rule::kFp8Nearest;
}
template <Rule kRule>
using ServedBits = std::conditional_t<IsFp8(kRule), uint8_t, uint16_t>;

#if UNSTICK_VECTORS
template <Rule kRule>
HWY_INLINE V16 AddDither(V32 bits, const uint16_t* dithers, size_t at) {
  if constexpr (!IsDrawn(kRule)) {
    const V32 odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(D32(), 1));
    return hn::BitCast(D16(), bits + odd + hn::Set(D32(), 0x7FFF));
  } else {
    return hn::BitCast(D16(), bits + LoadWidened(dithers + at));
  }
}

// RoundOrdinaryToFp16 of `a`, then of `b`.
HWY_INLINE V16 RoundToFp16(V32 a, V32 b) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)
  // This instruction names its rounding, and never flushes its result.
  const auto round = [](V32 bits) HWY_ATTR {
    return hn::BitCast(
        hn::Half<D16>(),
        hn::DemoteTo(hn::Rebind<hwy::float16_t, D32>(),
                     hn::BitCast(hn::ScalableTag<float>(), bits)));
  };
  return hn::Combine(D16(), round(b), round(a));
#else
  // Here DemoteTo truncates, or follows the thread's rounding mode.
  const auto round = [](V32 bits) HWY_ATTR {
    const auto all = [](uint32_t x) HWY_ATTR { return hn::Set(D32(), x); };
    const V32 magnitude = bits & all(kFp32Magnitude);
    const V32 exponent =
        hn::Min(hn::Max(hn::ShiftRight<23>(magnitude), all(101)), all(113));
    const V32 dropped = all(126) - exponent;
    const V32 exact =
        hn::IfThenElse(hn::Eq(dropped, all(13)), magnitude - all(kFp16Rebias),
                       (bits & all(0x7FFFFF)) | all(0x800000));
    const V32 dither = hn::ShiftRight<1>(all(1) << dropped) - all(1) +
                       ((exact >> dropped) & all(1));
    return hn::BitCast(D16(), (hn::ShiftRight<16>(bits) & all(0x8000)) |
                                  ((exact + dither) >> dropped));
  };
  return hn::ConcatEven(D16(), round(b), round(a));
#endif
}

// RoundOrdinaryToFp8 before its dither: the signed result in the upper half of
// each lane, and what remains of a step in the lower.
template <Rule kRule>
HWY_INLINE V32 InFp8Steps(V32 bits, uint32_t smallest_normal) {
  const auto all = [](uint32_t x) HWY_ATTR { return hn::Set(D32(), x); };
  const V32 magnitude = bits & all(kFp32Magnitude);
  const V32 binade = hn::Min(bits & all(kFp32Infinity), all(smallest_normal));
  const V32 exact = magnitude - binade + all(1U << 23);
  V32 dropped = hn::ShiftRight<23>(all(smallest_normal + (4U << 23)) - binade);
#if !HWY_ARCH_X86 || HWY_TARGET > HWY_AVX2
  dropped = hn::Min(dropped, all(31));  // From AVX2 on, a longer shift gives 0.
#endif
  V32 steps = exact >> dropped;
  if constexpr (!IsDrawn(kRule)) {
    steps |= hn::Min(exact - (steps << dropped), all(1));
  }
  return steps | hn::ShiftRight<8>(bits ^ magnitude);
}

// The results for `a` and `b`, which start at element `at` of a tile.
template <Rule kRule>
HWY_INLINE V16 RoundPair(V32 a, V32 b, const uint16_t* dithers, size_t at,
                         uint32_t smallest_normal) {
  if constexpr (kRule == Rule::kFp16) {
    return RoundToFp16(a, b);
  } else {
    if constexpr (IsFp8(kRule)) {
      a = InFp8Steps<kRule>(a, smallest_normal);
      b = InFp8Steps<kRule>(b, smallest_normal);
    }
    return hn::ConcatOdd(D16(),
                         AddDither<kRule>(b, dithers, at + HWY_LANES(uint32_t)),
                         AddDither<kRule>(a, dithers, at));
  }
}

// These two have each value in a lane of 16 bits.
template <typename Bits>
HWY_INLINE V16 LoadServed(const std::byte* from) {
  if constexpr (sizeof(Bits) == 2) {
    return LoadBytes(D16(), from);
  } else {
    return hn::PromoteTo(D16(), LoadBytes(hn::Rebind<Bits, D16>(), from));
  }
}

template <typename Bits>
HWY_INLINE void StoreServed(V16 served, std::byte* to) {
  const hn::Rebind<Bits, D16> d;
  if constexpr (sizeof(Bits) == 2) {
    StoreBytes(served, d, to);
  } else {
    const hn::RebindToSigned<D16> is_signed;
    StoreBytes(hn::DemoteTo(d, hn::BitCast(is_signed, served)), d, to);
  }
}

HWY_INLINE V16 CountEqual(V16 counts, V16 a, V16 b) {
  return counts - hn::VecFromMask(D16(), hn::Eq(a, b));
}

HWY_INLINE uint32_t SumOf(V32 lanes) {
  return hn::GetLane(hn::SumOfLanes(D32(), lanes));
}

// Rounds the tile's whole vectors and returns how many elements that was.
// If any value is near overflow or not finite it returns 0, having counted
// nothing, and the per-element rule decides.
template <Rule kRule, bool kTally>
HWY_INLINE size_t RoundVectors(const Run tile, const uint16_t* dithers,
                               int exponent, Tally& tally) {
  using Bits = ServedBits<kRule>;
  const uint32_t smallest_normal = Fp8SmallestNormal(exponent);
  constexpr size_t kStep = HWY_LANES(uint16_t);
  const size_t count = tile.length - tile.length % kStep;
  const V32 magnitude = hn::Set(D32(), kFp32Magnitude);
  const V16 zero = hn::Zero(D16());
  V32 largest = hn::Zero(D32());
  V16 zero_halves = zero;
  V16 same = zero;
  for (size_t at = 0; at < count; at += kStep) {
    const V32 a = LoadBytes(D32(), tile.source + 4 * at);
    const V32 b = LoadBytes(D32(), tile.source + 4 * at + 2 * kStep);
    const V16 served = RoundPair<kRule>(a, b, dithers, at, smallest_normal);
    StoreServed<Bits>(served, tile.served + sizeof(Bits) * at);
    largest = hn::Max(largest, hn::Max(a & magnitude, b & magnitude));
    if constexpr (kTally) {
      zero_halves = CountEqual(zero_halves, hn::BitCast(D16(), a), zero);
      zero_halves = CountEqual(zero_halves, hn::BitCast(D16(), b), zero);
      if (tile.previous != nullptr) {
        same = CountEqual(same, served,
                          LoadServed<Bits>(tile.previous + sizeof(Bits) * at));
      }
    }
  }
  const V32 limit = hn::Set(D32(), IsFp8(kRule) ? LargestOrdinaryFp8(exponent)
                                   : kRule == Rule::kFp16 ? kLargestOrdinaryFp16
                                                          : kLargestOrdinary);
  if (!hn::AllFalse(D32(), hn::Gt(largest, limit))) return 0;
  if constexpr (kTally) {
    // Each half of these sums is below 2^16, so the halves do not mix.
    tally.on_grid += SumOf(hn::BitCast(D32(), zero_halves)) & 0xFFFF;
    if (tile.previous != nullptr) {
      const uint32_t sums = SumOf(hn::BitCast(D32(), same));
      tally.changed += count - (sums & 0xFFFF) - (sums >> 16);
    }
  }
  return count;
}
#endif

template <Rule kRule, bool kTally>
HWY_INLINE void RoundTile(const PassJob& job, const Run& tile,
                          const uint16_t* dithers, Tally& tally) {
  size_t at = 0;
#if UNSTICK_VECTORS
  at = RoundVectors<kRule, kTally>(tile, dithers, job.exponent, tally);
#endif
  constexpr Draw kDraw = {.nearest = !IsDrawn(kRule),
                          .fp16 = kRule == Rule::kFp16};
  for (; at < tile.length; ++at) {
    RoundElement(job, tile, at, kDraw, kDraw.nearest ? 0 : dithers[at], tally);
  }
}

}  // namespace unstick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
