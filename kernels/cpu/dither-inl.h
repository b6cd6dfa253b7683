// A tile's dithers, by vectorised Philox. Compiled once per Highway target.
#if defined(UNSTICK_KERNELS_CPU_DITHER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef UNSTICK_KERNELS_CPU_DITHER_INL_H_
#undef UNSTICK_KERNELS_CPU_DITHER_INL_H_
#else
#define UNSTICK_KERNELS_CPU_DITHER_INL_H_
#endif

#include <hwy/highway.h>

#include "kernels/core/pass.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace unstick::cpu::HWY_NAMESPACE {

class Dithers {
 public:
  Dithers(uint64_t key, uint64_t tick) : key_(key), tick_(tick) {
#if UNSTICK_VECTORS
    for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
      keys_[round][0] = hn::Set(D32(), Low32(key) + round * kPhiloxKeyStep0);
      keys_[round][1] = hn::Set(D32(), High32(key) + round * kPhiloxKeyStep1);
    }
#endif
  }

  // One dither for each element of the tile, valid until the next call.
  template <size_t kServedSize = 2>
  const uint16_t* For(const Run& tile) {
    const uint64_t skip = tile.first % kDithersPerBlock;
    Fill<kServedSize>(tile, tile.first / kDithersPerBlock,
                      CeilDiv(skip + tile.length, kDithersPerBlock));
    return dithers_ + skip;
  }

 private:
#if UNSTICK_VECTORS
  // A round is a chain of dependent steps, so several run side by side.
  static constexpr size_t kChains = 2;
  static constexpr size_t kLanes = HWY_LANES(uint32_t);
  static constexpr size_t kBatch = kChains * kLanes * kDithersPerBlock;
  // Elements to prefetch in each round. With AVX-512 a whole batch is too many
  // lines at once, and was slower than none.
  static constexpr size_t kFetch = kLanes == 16 ? 32 : kBatch;

  // Each lane is one Philox block. Of every four lanes, Multiply swaps the
  // middle two. Words 2 and 3 are held in that swapped order, and as every
  // product crosses to the other pair, no round has to restore it.
  struct State {
    V32 word0, word1, word2, word3;
  };
  struct Product {
    V32 low, high;
  };

  static HWY_INLINE Product Multiply(V32 word, uint32_t multiplier) {
    const V32 factor = hn::Set(D32(), multiplier);
    const V32 even = hn::BitCast(D32(), hn::MulEven(word, factor));
    const V32 odd = hn::BitCast(D32(), hn::MulEven(OddToEven(word), factor));
    return {PickInBlocks<0>(even, odd), PickInBlocks<1>(even, odd)};
  }

  HWY_INLINE State Round(const State& state, int round) const {
    const Product product0 = Multiply(state.word0, kPhiloxMultiplier0);
    const Product product1 = Multiply(state.word2, kPhiloxMultiplier1);
    return {product1.high ^ (state.word1 ^ keys_[round][0]), product1.low,
            product0.high ^ (state.word3 ^ keys_[round][1]), product0.low};
  }

  // Stores the first of every four lanes, then the second, and so on.
  static HWY_INLINE void Store(const State& state, uint16_t* to) {
    constexpr size_t kStep = HWY_LANES(uint16_t);
    const D32 d32;
    const D64 d;
    const V64 front01 =
        BitCast(d, InterleaveLower(d32, state.word0, state.word1));
    const V64 front23 =
        BitCast(d, InterleaveUpper(d32, state.word0, state.word1));
    const V64 back02 =
        BitCast(d, InterleaveLower(d32, state.word2, state.word3));
    const V64 back13 =
        BitCast(d, InterleaveUpper(d32, state.word2, state.word3));
    StoreBytes(hn::InterleaveLower(d, front01, back02), d, to);
    StoreBytes(hn::CombineShiftRightBytes<8>(d, back13, front01), d,
               to + kStep);
    StoreBytes(hn::OddEven(back02, front23), d, to + 2 * kStep);
    StoreBytes(hn::InterleaveUpper(d, front23, back13), d, to + 3 * kStep);
  }

  // Not a lambda: GCC drops a call that only prefetches, unless it is inlined.
  template <size_t kSize>
  static HWY_INLINE void PrefetchFrom(const std::byte* base, size_t element) {
    constexpr size_t kLine = 64;
    constexpr size_t kAhead = kDigestBlock / 2;
    for (size_t at = 0; at < kSize * kFetch; at += kLine) {
      PrefetchAt(base, kSize * (element + kAhead) + at);
    }
  }

  // Philox leaves the memory bus idle, so fetch what rounding needs meanwhile.
  template <size_t kServedSize>
  static HWY_INLINE void Prefetch(const Run& tile, size_t element) {
    PrefetchFrom<4>(tile.source, element);
    PrefetchFrom<kServedSize>(tile.served, element);
    if (tile.previous != nullptr)
      PrefetchFrom<kServedSize>(tile.previous, element);
  }

  template <size_t kServedSize>
  void Fill(const Run& tile, uint64_t first_block, size_t blocks) {
    // Number the lanes so that Store leaves the blocks in order.
    const V32 lane = hn::Iota(D32(), 0);
    V32 counter = hn::Set(D32(), Low32(first_block)) + hn::ShiftRight<2>(lane) +
                  (lane & hn::Set(D32(), 3)) * hn::Set(D32(), kLanes / 4);
    // No tile crosses a multiple of 2^32 blocks, so the high word is fixed.
    const V32 block_high = hn::Set(D32(), High32(first_block));
    const V32 tick_low = hn::Set(D32(), Low32(tick_));
    const V32 tick_high = hn::Set(D32(), High32(tick_));

    for (size_t at = 0; at < blocks * kDithersPerBlock; at += kBatch) {
      State states[kChains];
      for (State& state : states) {
        state = {counter, block_high, tick_low, tick_high};
        counter += hn::Set(D32(), kLanes);
      }
#pragma GCC unroll 10
      for (int round = 0; round < kPhiloxRounds; ++round) {
        if (round * kFetch < kBatch)
          Prefetch<kServedSize>(tile, at + round * kFetch);
#pragma GCC unroll 4
        for (State& state : states) state = Round(state, round);
      }
#pragma GCC unroll 4
      for (size_t i = 0; i < kChains; ++i) {
        Store(states[i], dithers_ + at + i * kLanes * kDithersPerBlock);
      }
    }
  }

  V32 keys_[kPhiloxRounds][2];
#else
  static constexpr size_t kBatch = kDithersPerBlock;

  template <size_t kServedSize>
  void Fill(const Run& /*tile*/, uint64_t first_block, size_t blocks) {
    for (size_t i = 0; i < blocks; ++i) {
      const PhiloxWords block = DitherBlock(key_, tick_, first_block + i);
      for (uint32_t lane = 0; lane < kDithersPerBlock; ++lane) {
        dithers_[i * kDithersPerBlock + lane] = DitherAt(block, lane);
      }
    }
  }
#endif

  alignas(64) uint16_t dithers_[RoundUp(kDigestBlock, kBatch)];
  [[maybe_unused]] uint64_t key_;
  uint64_t tick_;
};

}  // namespace unstick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
