// The fp8 rule of docs/rounding.md, one element at a time: e4m3 values, times a
// power of two that each tensor keeps. These bits never change between
// releases.
#ifndef UNSTICK_KERNELS_CORE_FP8_H_
#define UNSTICK_KERNELS_CORE_FP8_H_

#include <bit>
#include <cstdint>

#include "kernels/core/rounding.h"

namespace unstick {

inline constexpr int kLeastExponent = -100;
// Above it, bf16 could not hold the largest value.
inline constexpr int kGreatestExponent = 119;

inline constexpr uint32_t kFp8Largest = 0x7E;  // 448.
inline constexpr uint8_t kFp8Nan = 0x7F;

// The least exponent at which a finite fp32 magnitude is at most 224, which is
// 1.75 * 2^7.
constexpr int ExponentFor(uint32_t magnitude) {
  const int least = static_cast<int>((magnitude + 0x1FFFFF) >> 23) - 127 - 7;
  return least < kLeastExponent ? kLeastExponent : least;
}

// The fp32 bits of 2^exponent.
UNSTICK_HD constexpr uint32_t ScaleBits(int exponent) {
  return static_cast<uint32_t>(127 + exponent) << 23;
}

// Two fp32 magnitudes. Up to the second nothing saturates, and
// RoundOrdinaryToFp8 is the whole rule.
UNSTICK_HD constexpr uint32_t Fp8SmallestNormal(int exponent) {
  return ScaleBits(exponent - 6);
}
UNSTICK_HD constexpr uint32_t LargestOrdinaryFp8(int exponent) {
  return ScaleBits(exponent + 8) | 0x600000;
}

// The e4m3 magnitude, or a larger number if it saturates. `dither` counts only
// if it is not `nearest`.
UNSTICK_HD constexpr uint32_t RoundOrdinaryToFp8(uint32_t magnitude,
                                                 uint32_t smallest_normal,
                                                 bool nearest,
                                                 uint32_t dither) {
  const uint32_t own = magnitude & kFp32Infinity;
  const uint32_t binade = own < smallest_normal ? own : smallest_normal;
  const uint32_t exact = magnitude - binade + (1U << 23);
  // A subnormal result drops more bits.
  const uint32_t below = (smallest_normal - binade) >> 23;
  const uint32_t dropped = 4 + (below < 27 ? below : 27);
  // In e4m3 steps, with 16 bits after the point.
  uint32_t steps = exact >> dropped;
  if (nearest) {
    steps |= steps << dropped != exact ? 1 : 0;  // Then it is no tie.
    dither = NearestDither(steps);
  }
  return (steps + dither) >> 16;
}

// What is not finite gives a NaN, since e4m3 has no infinity.
UNSTICK_HD constexpr Rounded RoundBitsToFp8(uint32_t bits, int exponent,
                                            Draw draw, uint32_t dither) {
  const uint32_t magnitude = bits & kFp32Magnitude;
  if (magnitude >= kFp32Infinity) return {kFp8Nan, false, true, false};
  const uint32_t raised = RoundOrdinaryToFp8(
      magnitude, Fp8SmallestNormal(exponent), draw.nearest, dither);
  const bool saturated = raised > kFp8Largest;
  return {static_cast<uint16_t>(((bits >> 24) & 0x80) |
                                (saturated ? kFp8Largest : raised)),
          IsOnGrid(bits), false, saturated};
}

// Exact.
constexpr float Fp8ToFloat(uint8_t bits, int exponent = 0) {
  const uint32_t magnitude = bits & 0x7F;
  if (magnitude == kFp8Nan) return std::bit_cast<float>(kBf16Nan * 0x10000U);
  const float value =
      magnitude < 8
          ? static_cast<float>(magnitude) *
                std::bit_cast<float>(ScaleBits(exponent - 9))
          : std::bit_cast<float>((magnitude << 20) + ScaleBits(exponent - 7));
  return bits == magnitude ? value : -value;
}

}  // namespace unstick

#endif  // UNSTICK_KERNELS_CORE_FP8_H_
