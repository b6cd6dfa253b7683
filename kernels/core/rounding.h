// The rounding contract of docs/rounding.md, one element at a time.
// These bits never change between releases.
#ifndef UNSTICK_KERNELS_CORE_ROUNDING_H_
#define UNSTICK_KERNELS_CORE_ROUNDING_H_

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "kernels/core/dtype.h"
#include "kernels/core/philox.h"
#include "kernels/core/portable.h"

namespace unstick {

// The numbers are those of unstick.v1.Mode.
enum class Mode : uint8_t {
  kStochastic = 1,
  kHeld = 2,
  kNearest = 3,
  kFp16 = 4,
};

std::string_view ModeName(Mode mode);
std::optional<Mode> ModeFromName(std::string_view name);

// What the mode makes of fp32 masters.
constexpr Dtype ServedDtype(Mode mode) {
  return mode == Mode::kFp16 ? Dtype::kFloat16 : Dtype::kBfloat16;
}

// What the linear layers are served in. The numbers are those of
// unstick.v1.Format.
enum class Format : uint8_t {
  kBf16 = 1,  // As all others: in fp16, if that is the mode.
  kFp8 = 2,
};

// How a run rounds.
struct Rounding {
  uint64_t seed = 0;
  Mode mode = Mode::kStochastic;
  uint64_t redraw_every = 1;
  Format format = Format::kBf16;

  bool operator==(const Rounding&) const = default;
};

// All that a kernel needs to know of the mode and the step.
struct Draw {
  bool nearest = false;  // Nothing is drawn.
  uint64_t tick = 0;
  bool fp16 = false;  // Only with `nearest`.
};

Draw DrawForStep(const Rounding& rounding, uint64_t step);

// Without the parts that DDP, FSDP, torch.compile and checkpointing add.
std::string WithoutWrappers(std::string_view name);
uint64_t TensorKey(std::string_view canonical_name, uint64_t seed);

inline constexpr uint32_t kDithersPerBlock = 8;
inline constexpr uint32_t kFp32Magnitude = 0x7FFFFFFF;
inline constexpr uint32_t kFp32Infinity = 0x7F800000;
inline constexpr uint32_t kBf16Largest = 0x7F7F;
inline constexpr uint16_t kBf16Nan = 0x7FC0;

// Up to this fp32 magnitude nothing saturates, and RoundOrdinary is the whole
// rule. The tuned kernels rely on that.
inline constexpr uint32_t kLargestOrdinary = kBf16Largest << 16;

// The dithers of elements 8 * block to 8 * block + 7.
UNSTICK_HD constexpr PhiloxWords DitherBlock(uint64_t key, uint64_t tick,
                                             uint64_t block) {
  return Philox({{Low32(block), High32(block), Low32(tick), High32(tick)}},
                key);
}

UNSTICK_HD constexpr uint32_t DitherAt(const PhiloxWords& block,
                                       uint32_t lane) {
  return (block.word[lane / 2] >> (16 * (lane % 2))) & 0xFFFF;
}

// Nearest rounding with ties to even is the same rule with this dither.
UNSTICK_HD constexpr uint32_t NearestDither(uint32_t bits) {
  return 0x7FFF + ((bits >> 16) & 1);
}

UNSTICK_HD constexpr uint32_t RoundOrdinary(uint32_t bits, uint32_t dither) {
  return (bits + dither) >> 16;
}

UNSTICK_HD constexpr bool IsOnGrid(uint32_t finite_bits) {
  return (finite_bits & 0xFFFF) == 0;
}

struct Rounded {
  uint16_t bits;
  bool on_grid;     // bf16 represents the master, whatever the mode.
  bool non_finite;  // `bits` is a NaN or an infinity.
  bool saturated;   // The master is finite, but too large for the served type.
};

UNSTICK_HD constexpr Rounded RoundBits(uint32_t bits, uint32_t dither) {
  const uint32_t magnitude = bits & kFp32Magnitude;
  if (magnitude >= kFp32Infinity) {
    const auto infinity = static_cast<uint16_t>(bits >> 16);
    return {magnitude == kFp32Infinity ? infinity : kBf16Nan, false, true,
            false};
  }
  const uint32_t sign = (bits >> 16) & 0x8000;
  const uint32_t raised = RoundOrdinary(magnitude, dither);
  const bool saturated = raised > kBf16Largest;
  return {static_cast<uint16_t>(sign | (saturated ? kBf16Largest : raised)),
          IsOnGrid(bits), false, saturated};
}

inline constexpr uint16_t kFp16Infinity = 0x7C00;
inline constexpr uint16_t kFp16Nan = 0x7E00;

// fp32 magnitudes: 2^-14, and the last below 65520, which rounds to infinity.
inline constexpr uint32_t kFp16SmallestNormal = 0x38800000;
inline constexpr uint32_t kLargestOrdinaryFp16 = 0x477FEFFF;
// The difference of the exponents' biases, in fp32's exponent field.
inline constexpr uint32_t kFp16Rebias = (127 - 15) << 23;

// The whole rule up to kLargestOrdinaryFp16. In integers, so that no rounding
// or flushing mode of the caller's thread can change it.
UNSTICK_HD constexpr uint32_t RoundOrdinaryToFp16(uint32_t bits) {
  const uint32_t magnitude = bits & kFp32Magnitude;
  const bool normal = magnitude >= kFp16SmallestNormal;
  const uint32_t exponent = magnitude >> 23;
  // A subnormal result drops more bits; dropping 25 leaves zero.
  const uint32_t dropped = normal ? 13 : (exponent > 101 ? 126 - exponent : 25);
  const uint32_t exact =
      normal ? magnitude - kFp16Rebias : (magnitude & 0x7FFFFF) | 0x800000;
  const uint32_t dither = (1U << (dropped - 1)) - 1 + ((exact >> dropped) & 1);
  return ((bits >> 16) & 0x8000) | ((exact + dither) >> dropped);
}

// An overflow gives an infinity, and is both non-finite and saturated.
UNSTICK_HD constexpr Rounded RoundBitsToFp16(uint32_t bits) {
  const uint32_t magnitude = bits & kFp32Magnitude;
  if (magnitude > kFp32Infinity) return {kFp16Nan, false, true, false};
  const bool finite = magnitude < kFp32Infinity;
  const bool on_grid = finite && IsOnGrid(bits);
  if (magnitude > kLargestOrdinaryFp16) {
    return {static_cast<uint16_t>(((bits >> 16) & 0x8000) | kFp16Infinity),
            on_grid, true, finite};
  }
  return {static_cast<uint16_t>(RoundOrdinaryToFp16(bits)), on_grid, false,
          false};
}

// The rule of any mode. `dither` counts only if something is drawn.
UNSTICK_HD constexpr Rounded RoundWithDraw(uint32_t bits, Draw draw,
                                           uint32_t dither) {
  if (draw.fp16) return RoundBitsToFp16(bits);
  return RoundBits(bits, draw.nearest ? NearestDither(bits) : dither);
}

// Exact.
constexpr float Fp16ToFloat(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFF;
  float value = 0x1p-24F * static_cast<float>(magnitude);  // If subnormal.
  if (magnitude >= kFp16Infinity) {
    value = std::bit_cast<float>(kFp32Infinity | (magnitude << 13));
  } else if (magnitude >= 0x400) {
    value = std::bit_cast<float>((magnitude << 13) + kFp16Rebias);
  }
  return bits == magnitude ? value : -value;
}

}  // namespace unstick

#endif  // UNSTICK_KERNELS_CORE_ROUNDING_H_
