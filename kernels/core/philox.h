// Philox4x32-10, the counter-based generator of Salmon et al. (SC 2011).
#ifndef UNSTICK_KERNELS_CORE_PHILOX_H_
#define UNSTICK_KERNELS_CORE_PHILOX_H_

#include <cstdint>

#include "kernels/core/portable.h"

namespace unstick {

inline constexpr int kPhiloxRounds = 10;
inline constexpr uint32_t kPhiloxMultiplier0 = 0xD2511F53;
inline constexpr uint32_t kPhiloxMultiplier1 = 0xCD9E8D57;
inline constexpr uint32_t kPhiloxKeyStep0 = 0x9E3779B9;
inline constexpr uint32_t kPhiloxKeyStep1 = 0xBB67AE85;

struct PhiloxWords {
  uint32_t word[4];
};

UNSTICK_HD constexpr uint32_t Low32(uint64_t value) {
  return static_cast<uint32_t>(value);
}

UNSTICK_HD constexpr uint32_t High32(uint64_t value) {
  return static_cast<uint32_t>(value >> 32);
}

UNSTICK_HD constexpr uint64_t WideProduct(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  // Left to itself, nvcc widens the factors and multiplies their zero halves.
  if (!__builtin_is_constant_evaluated()) {
    uint64_t product = 0;
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
    return product;
  }
#endif
  return uint64_t{a} * b;
}

UNSTICK_HD constexpr PhiloxWords Philox(PhiloxWords state, uint64_t key) {
  uint32_t key0 = Low32(key);
  uint32_t key1 = High32(key);
  UNSTICK_UNROLL
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t product0 = WideProduct(state.word[0], kPhiloxMultiplier0);
    const uint64_t product1 = WideProduct(state.word[2], kPhiloxMultiplier1);
    state = {{High32(product1) ^ state.word[1] ^ key0, Low32(product1),
              High32(product0) ^ state.word[3] ^ key1, Low32(product0)}};
    key0 += kPhiloxKeyStep0;
    key1 += kPhiloxKeyStep1;
  }
  return state;
}

}  // namespace unstick

#endif  // UNSTICK_KERNELS_CORE_PHILOX_H_
