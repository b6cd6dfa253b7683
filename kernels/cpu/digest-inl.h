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
#include <numeric>

#include "kernels/core/pass.h"
#include "kernels/cpu/lane_weights.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace unstick::cpu::HWY_NAMESPACE {

#if UNSTICK_VECTORS
template <typename D>
HWY_INLINE int64_t WideSumOf(D d, hn::Vec<D> lanes) {
  HWY_ALIGN hn::TFromD<D> stored[hn::MaxLanes(D())];
  hn::Store(lanes, d, stored);
  return std::accumulate(std::begin(stored), std::end(stored), int64_t{0});
}

// The sum of `count` bytes, in whole vectors, each times its lane's weight.
// Products of 16 bits take half the instructions, and in one block no lane of
// a sum can overflow.
HWY_INLINE uint64_t WeighBytes(const std::byte* data, size_t lane,
                               size_t count) {
  static_assert(kDigestBlock / HWY_LANES(int16_t) * 2 * 255 < 1 << 16);
  const hn::ScalableTag<int16_t> d;
  const hn::ScalableTag<int32_t> wide;
  auto plain = hn::Zero(d);
  auto low = hn::Zero(wide);
  auto high = low;
  auto more_low = low;
  auto more_high = low;
  for (size_t at = 0; at < count; at += hn::Lanes(d)) {
    const auto bytes = hn::PromoteTo(
        d, LoadBytes(hn::Rebind<uint8_t, decltype(d)>(), data + at));
    plain += bytes;
    low = hn::ReorderWidenMulAccumulate(
        wide, bytes, hn::LoadU(d, kLaneWeightHalves.low + lane + at), low,
        more_low);
    high = hn::ReorderWidenMulAccumulate(
        wide, bytes, hn::LoadU(d, kLaneWeightHalves.high + lane + at), high,
        more_high);
  }
  return kHalvesOffset * WideSumOf(d, plain) + WideSumOf(wide, low + more_low) +
         WideSumOf(wide, high + more_high) * 65536;
}
#endif

// What `length` elements of 8 or 16 bits from index `first` on add to the
// digest. Cold ones are not in the cache, and the hardware's prefetch stops at
// each page. Then what follows `also_cold` is fetched too.
template <typename Bits, bool kCold = false>
HWY_INLINE Uint128
DigestTile(const std::byte* data, uint64_t first, size_t length,
           [[maybe_unused]] const std::byte* also_cold = nullptr) {
  constexpr size_t kSize = sizeof(Bits);
  const size_t lane = first % kDigestBlock;
  const uint32_t* weights = kLaneWeights.weight + lane;
  uint64_t sum = SumOfLaneWeights(lane, length);  // The "+ 1" of each element.
  size_t at = 0;
#if UNSTICK_VECTORS
  if constexpr (kSize == 1 && !kCold) {
    at = length - length % HWY_LANES(int16_t);
    sum += WeighBytes(data, lane, at);
  }
  constexpr size_t kStep = HWY_LANES(uint32_t);
  V64 even = hn::Zero(D64());
  V64 odd = even;
#pragma GCC unroll 2
  for (; at + kStep <= length; at += kStep) {
    if constexpr (kCold)
      PrefetchAt(at / kStep % 2 == 0 ? data : also_cold, kSize * at + 8192);
    const V32 bits = LoadWidened<Bits>(data + kSize * at);
    even += hn::MulEven(bits, hn::LoadU(D32(), weights + at));
    odd += hn::MulEven(OddToEven(bits), hn::LoadU(D32(), weights + at + 1));
  }
  sum += hn::GetLane(hn::SumOfLanes(D64(), even + odd));
#endif
  for (; at < length; ++at) {
    sum += uint64_t{weights[at]} * LoadUnaligned<Bits>(data + kSize * at);
  }
  return Uint128{sum} * BlockWeight(first / kDigestBlock);
}

// False only if the tile holds no NaN.
template <typename Bits>
HWY_INLINE bool MayHoldNan(const std::byte* data, size_t length, Dtype dtype) {
  constexpr Bits kMagnitude = static_cast<Bits>(~0U) >> 1;
  // Either an integer type, or one whose NaN has no magnitude of its own.
  if (!IsNan(dtype, kMagnitude))
    return IsNan(dtype, 0x80) || IsNan(dtype, 0xFF);
  Bits largest = 0;
  for (size_t at = 0; at < length; ++at) {
    const Bits magnitude =
        LoadUnaligned<Bits>(data + sizeof(Bits) * at) & kMagnitude;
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

template <typename Bits>
HWY_INLINE void KeepNarrow(const Run& tile, const std::byte* original,
                           Dtype dtype, Tally& tally) {
  if (MayHoldNan<Bits>(tile.source, tile.length, dtype)) {
    KeepElements<Bits>(tile, dtype, tally);
  } else {
    tally.digest.Add(DigestTile<Bits, /*kCold=*/true>(tile.source, tile.first,
                                                      tile.length, original));
  }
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
  } else if (size == 2) {
    KeepNarrow<uint16_t>(tile, original, dtype, tally);
  } else {
    KeepNarrow<uint8_t>(tile, original, dtype, tally);
  }
}

}  // namespace unstick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
