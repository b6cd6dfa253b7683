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

inline uint64_t SumOfLaneWeights(size_t lane, size_t count) {
  return kLaneWeightsBefore[lane + count] - kLaneWeightsBefore[lane];
}

}  // namespace unstick::cpu

#endif  // UNSTICK_KERNELS_CPU_LANE_WEIGHTS_H_
