// Digests one tile, and copies tiles that are not rounded. Compiled once per
// Highway target.
#if defined(UNSTICK_KERNELS_CPU_DIGEST_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef UNSTICK_KERNELS_CPU_DIGEST_INL_H_
#undef UNSTICK_KERNELS_CPU_DIGEST_INL_H_
#else
#define UNSTICK_KERNELS_CPU_DIGEST_INL_H_
#endif

#include <hwy/highway.h>

#include <cstring>

#include "kernels/core/pass.h"
#include "kernels/cpu/lane_weights.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace unstick::cpu::HWY_NAMESPACE {

// What `length` 16-bit elements from index `first` on add to the digest. Cold
// ones are not in the cache, and the hardware's prefetch stops at each page.
// Then what follows `also_cold` is fetched too.
template <bool kCold = false>
HWY_INLINE Uint128
DigestTile16(const std::byte* data, uint64_t first, size_t length,
             [[maybe_unused]] const std::byte* also_cold = nullptr) {
  const size_t lane = first % kDigestBlock;
  const uint32_t* weights = kLaneWeights.weight + lane;
  uint64_t sum = SumOfLaneWeights(lane, length);  // The "+ 1" of each element.
  size_t at = 0;
#if UNSTICK_VECTORS
  constexpr size_t kStep = HWY_LANES(uint32_t);
  V64 even = hn::Zero(D64());
  V64 odd = even;
#pragma GCC unroll 2
  for (; at + kStep <= length; at += kStep) {
    if constexpr (kCold)
      PrefetchAt(at / kStep % 2 == 0 ? data : also_cold, 2 * at + 8192);
    const V32 bits = LoadWidened(data + 2 * at);
    even += hn::MulEven(bits, hn::LoadU(D32(), weights + at));
    odd += hn::MulEven(OddToEven(bits), hn::LoadU(D32(), weights + at + 1));
  }
  sum += hn::GetLane(hn::SumOfLanes(D64(), even + odd));
#endif
  for (; at < length; ++at) {
    sum += uint64_t{weights[at]} * LoadUnaligned<uint16_t>(data + 2 * at);
  }
  return Uint128{sum} * BlockWeight(first / kDigestBlock);
}

// False only if the tile holds no NaN of a 16-bit type.
HWY_INLINE bool MayHoldNan16(const std::byte* data, size_t length,
                             Dtype dtype) {
  if (!IsNan(dtype, 0x7FFF)) return false;  // An integer type.
  uint16_t largest = 0;
  for (size_t at = 0; at < length; ++at) {
    const uint16_t magnitude = LoadUnaligned<uint16_t>(data + 2 * at) & 0x7FFF;
    largest = HWY_MAX(largest, magnitude);
  }
  return IsNan(dtype, largest);
}

template <typename Bits>
HWY_INLINE void KeepElements(const Run& tile, Dtype dtype, Tally& tally) {
  const size_t lane = tile.first % kDigestBlock;
  Uint128 sum = SumOfLaneWeights(lane, tile.length);
  for (size_t at = 0; at < tile.length; ++at) {
    sum += Uint128{KeepElementAs<Bits>(tile, at, dtype, tally)} *
           kLaneWeights.weight[lane + at];
  }
  tally.digest.Add(sum * BlockWeight(tile.first / kDigestBlock));
}

HWY_INLINE void KeepTile(Run tile, Dtype dtype, Tally& tally) {
  const size_t size = SizeOf(dtype);
  const std::byte* const original = tile.source;
  if (tile.served != nullptr) {
    // Judge the copy, since another process can write to the source.
    std::memcpy(tile.served, tile.source, tile.length * size);
    tile.source = tile.served;
    tile.served = nullptr;
  }
  if (size == 8) {
    KeepElements<uint64_t>(tile, dtype, tally);
  } else if (size == 4) {
    KeepElements<uint32_t>(tile, dtype, tally);
  } else if (size == 1) {
    KeepElements<uint8_t>(tile, dtype, tally);
  } else if (MayHoldNan16(tile.source, tile.length, dtype)) {
    KeepElements<uint16_t>(tile, dtype, tally);
  } else {
    tally.digest.Add(DigestTile16</*kCold=*/true>(tile.source, tile.first,
                                                  tile.length, original));
  }
}

}  // namespace unstick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
