// The tensor digest of docs/rounding.md: the sum, modulo 2^128, of
// (bits + 1) * LaneWeight(index % 1024) * BlockWeight(index / 1024).
#ifndef UNSTICK_KERNELS_CORE_DIGEST_H_
#define UNSTICK_KERNELS_CORE_DIGEST_H_

#include <cstdint>
#include <string>

#include "kernels/core/portable.h"

namespace unstick {

inline constexpr uint32_t kDigestBlock = 1024;

// In memory, these are the 16 little-endian bytes that the API carries.
struct Digest {
  uint64_t low = 0;
  uint64_t high = 0;

  UNSTICK_HD constexpr void Add(Uint128 term) {
    const Uint128 sum = value() + term;
    low = static_cast<uint64_t>(sum);
    high = static_cast<uint64_t>(sum >> 64);
  }
  UNSTICK_HD constexpr Uint128 value() const {
    return (Uint128{high} << 64) | low;
  }
  bool operator==(const Digest&) const = default;
};

// 32 hexadecimal digits, most significant first.
std::string ToHex(const Digest& digest);

// The low 11 bits name the lane, which keeps all positions' weights distinct.
UNSTICK_HD constexpr uint32_t LaneWeight(uint32_t lane) {
  uint32_t x = (lane + 1) * 0x9E3779B1U;
  x = (x ^ (x >> 16)) * 0x85EBCA6BU;
  x = (x ^ (x >> 13)) * 0xC2B2AE35U;
  return ((x ^ (x >> 16)) << 11) | (2 * lane + 1);
}

// A bijection on 53 bits, above 11 bits that leave the lane's name intact.
UNSTICK_HD constexpr uint64_t BlockWeight(uint64_t block) {
  constexpr uint64_t kMask = (uint64_t{1} << 53) - 1;
  uint64_t x = (block + 0x9E3779B97F4A7C15U) & kMask;
  x = ((x ^ (x >> 27)) * 0xBF58476D1CE4E5B9U) & kMask;
  x = ((x ^ (x >> 26)) * 0x94D049BB133111EBU) & kMask;
  return ((x ^ (x >> 28)) << 11) | 1;
}

UNSTICK_HD constexpr Uint128 DigestTerm(uint64_t bits, uint64_t index) {
  return (Uint128{bits} + 1) * LaneWeight(index % kDigestBlock) *
         BlockWeight(index / kDigestBlock);
}

// LaneWeight as a table, for the tuned kernels.
struct LaneWeights {
  constexpr LaneWeights() {
    for (uint32_t lane = 0; lane < kDigestBlock; ++lane) {
      weight[lane] = LaneWeight(lane);
    }
  }
  // Padded, since vector code reads from one lane further on.
  alignas(64) uint32_t weight[kDigestBlock + 1] = {};
};

}  // namespace unstick

#endif  // UNSTICK_KERNELS_CORE_DIGEST_H_
