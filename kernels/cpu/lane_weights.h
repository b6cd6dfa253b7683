// The digest's tables, shared by all CPU targets.
#ifndef UNSTICK_KERNELS_CPU_LANE_WEIGHTS_H_
#define UNSTICK_KERNELS_CPU_LANE_WEIGHTS_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/core/digest.h"

namespace unstick::cpu {

inline constexpr LaneWeights kLaneWeights;

inline constexpr auto kLaneWeightsBefore = [] {
  std::array<uint64_t, kDigestBlock + 1> sums = {};
  for (uint32_t lane = 0; lane < kDigestBlock; ++lane) {
    sums[lane + 1] = sums[lane] + LaneWeight(lane);
  }
  return sums;
}();

// A lane's weight is kHalvesOffset + low + (high << 16), in signed halves.
inline constexpr int64_t kHalvesOffset = 0x80008000;
struct LaneWeightHalves {
  int16_t low[kDigestBlock];
  int16_t high[kDigestBlock];
};
inline constexpr auto kLaneWeightHalves = [] {
  LaneWeightHalves halves = {};
  for (uint32_t lane = 0; lane < kDigestBlock; ++lane) {
    const uint32_t shifted = LaneWeight(lane) ^ kHalvesOffset;
    halves.low[lane] = static_cast<int16_t>(shifted);
    halves.high[lane] = static_cast<int16_t>(shifted >> 16);
  }
  return halves;
}();

inline uint64_t SumOfLaneWeights(size_t lane, size_t count) {
  return kLaneWeightsBefore[lane + count] - kLaneWeightsBefore[lane];
}

}  // namespace unstick::cpu

#endif  // UNSTICK_KERNELS_CPU_LANE_WEIGHTS_H_
