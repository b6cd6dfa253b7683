// The rounding contract of docs/rounding.md, one element at a time.
// These bits never change between releases.
#ifndef UNSTICK_KERNELS_CORE_ROUNDING_H_
#define UNSTICK_KERNELS_CORE_ROUNDING_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "kernels/core/philox.h"
#include "kernels/core/portable.h"

namespace unstick {

// The numbers are those of unstick.v1.Mode.
enum class Mode : uint8_t { kStochastic = 1, kHeld = 2, kNearest = 3 };

std::string_view ModeName(Mode mode);
std::optional<Mode> ModeFromName(std::string_view name);

// How a run rounds.
struct Rounding {
  uint64_t seed = 0;
  Mode mode = Mode::kStochastic;
  uint64_t redraw_every = 1;

  bool operator==(const Rounding&) const = default;
};

// All that a kernel needs to know of the mode and the step.
struct Draw {
  bool nearest = false;
  uint64_t tick = 0;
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
  bool on_grid;
  bool non_finite;
  bool saturated;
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

}  // namespace unstick

#endif  // UNSTICK_KERNELS_CORE_ROUNDING_H_
