// A thread's pass over the whole groups of an aligned job, 16 bytes at a time.
// It has loads in flight while it computes, and makes no choice for an element.
#ifndef UNSTICK_KERNELS_CUDA_WHOLE_GROUPS_H_
#define UNSTICK_KERNELS_CUDA_WHOLE_GROUPS_H_

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/walks.h"

namespace unstick::cuda {

enum class Rule : uint8_t {
  kDrawn,
  kNearest,
  kFp16,
  kKept,
  kFp8Drawn,
  kFp8Nearest,
  kKeptBytes
};

template <Rule kRule>
class WholeGroups {
 public:
  UNSTICK_HD WholeGroups(const PassJob& job, uint64_t tick)
      : source_(job.source),
        served_(job.served),
        previous_(job.previous),
        key_(job.key),
        tick_(tick),
        nan_margin_(NanMargin(job.dtype)),
        exponent_(job.exponent) {}

  // Returns false, having counted nothing, if a value is near overflow or not
  // finite. Then the rule for single elements must do it all again.
  template <typename Walk>
  UNSTICK_HD bool Run(Walk walk, Tally& tally) {
    Batch even;
    if constexpr (std::is_same_v<Walk, StraightWalk>) {
      Batch odd;
      Walk ahead = walk;
      Load(ahead, even);
      UNSTICK_ROLLED
      for (uint32_t left = kBatches / 2; left > 0; --left) {
        Load(ahead, odd);
        Use(walk, even);
        if (left > 1) Load(ahead, even);
        Use(walk, odd);
      }
    } else {  // It leaves no registers for a second batch.
      UNSTICK_ROLLED
      for (uint32_t left = kBatches; left > 0; --left) {
        Walk ahead = walk;
        Load(ahead, even);
        Use(walk, even);
      }
    }
    const uint32_t limit = kFp8 ? LargestOrdinaryFp8(exponent_)
                           : kRule == Rule::kFp16 ? kLargestOrdinaryFp16
                                                  : kLargestOrdinary;
    if (kKept ? (extreme_ & 0x80008000) != 0 : extreme_ > 2 * limit)
      return false;
    tally.digest = digest_;
    tally.on_grid = 8 * rounded_ - SumOfHalves(off_grid_);
    tally.changed = previous_ != nullptr ? SumOfHalves(changed_) : 0;
    return true;
  }

 private:
  static constexpr bool kKept =
      kRule == Rule::kKept || kRule == Rule::kKeptBytes;
  static constexpr bool kDrawn =
      kRule == Rule::kDrawn || kRule == Rule::kFp8Drawn;
  static constexpr bool kFp8 =
      kRule == Rule::kFp8Drawn || kRule == Rule::kFp8Nearest;
  static constexpr uint32_t kServedSize =
      kFp8 || kRule == Rule::kKeptBytes ? 1 : 2;

  struct Loaded {
    Quad source[kKept ? 1 : 2] = {};
    Quad previous = {};
  };
  // Kept groups are a third of the size, so more of them are loaded at once.
  static constexpr uint32_t kBatchSize = kKept ? 4 : 1;
  static constexpr uint32_t kBatches =
      (kKept ? kKeptGroupsPerThread : kRoundedGroupsPerThread) / kBatchSize;
  using Batch = Loaded[kBatchSize];

  // Added to a pair of magnitudes, it sets the top bit of each that may be a
  // NaN.
  UNSTICK_HD static uint32_t NanMargin(Dtype dtype) {
    if (dtype == Dtype::kBfloat16) return 0x007F007F;
    if (dtype == Dtype::kFloat16) return 0x03FF03FF;
    if (dtype == Dtype::kFloat8E4m3fn) return 0x7F817F81;
    return IsNan(dtype, 0x80) || IsNan(dtype, 0xFF) ? 0x80008000 : 0;
  }

  UNSTICK_HD static Quad LoadServed(const std::byte* from) {
    return kServedSize == 2 ? LoadQuad(from) : LoadHalfQuad(from);
  }

  // Of what LoadServed gave.
  UNSTICK_HD static uint32_t PairAt(const Quad& loaded, uint32_t i) {
    return kServedSize == 2 ? loaded.word[i]
                            : BytesAsPair(loaded.word[i / 2], i % 2 == 1);
  }

  UNSTICK_HD static uint32_t SumOfHalves(uint32_t pair) {
    return (pair & 0xFFFF) + (pair >> 16);
  }

  template <typename Walk>
  UNSTICK_HD void Load(Walk& walk, Batch& batch) const {
    UNSTICK_UNROLL
    for (Loaded& group : batch) {
      const Place place = walk.Next();
      if (!place.whole) continue;
      if constexpr (kKept) {
        group.source[0] = LoadServed(source_ + kServedSize * place.source);
      } else {
        const std::byte* from = source_ + 4 * place.source;
        group.source[0] = LoadQuad(from);
        group.source[1] = LoadQuad(from + 16);
        if (previous_ != nullptr)
          group.previous = LoadServed(previous_ + kServedSize * place.served);
      }
    }
  }

  template <typename Walk>
  UNSTICK_HD void Use(Walk& walk, const Batch& batch) {
    UNSTICK_UNROLL
    for (const Loaded& group : batch) {
      const Place place = walk.Next();
      if (!place.whole) continue;
      const Quad bits = Served(group, place.index);
      if (served_ != nullptr) {
        if constexpr (kServedSize == 2) {
          StoreQuad(bits, served_ + 2 * place.served);
        } else {
          StoreLowBytes(bits, served_ + place.served);
        }
      }
      digest_.Add(walk.Term(place, bits));
    }
  }

  // Each value in 16 bits.
  UNSTICK_HD Quad Served(const Loaded& group, uint64_t index) {
    Quad bits = {};
    if constexpr (kKept) {
      constexpr uint32_t kMagnitudes =
          kServedSize == 2 ? 0x7FFF7FFF : 0x007F007F;
      UNSTICK_UNROLL
      for (uint32_t i = 0; i < 4; ++i) {
        bits.word[i] = PairAt(group.source[0], i);
        extreme_ |= (bits.word[i] & kMagnitudes) + nan_margin_;
      }
    } else {
      const PhiloxWords dithers =
          kDrawn ? DitherBlock(key_, tick_, index / 8) : PhiloxWords{};
      UNSTICK_UNROLL
      for (uint32_t i = 0; i < 4; ++i) {
        const uint32_t a = group.source[i / 2].word[2 * i % 4];
        const uint32_t b = group.source[i / 2].word[2 * i % 4 + 1];
        bits.word[i] = RoundPair(a, b, dithers.word[i]);
        extreme_ = 2 * a > extreme_ ? 2 * a : extreme_;
        extreme_ = 2 * b > extreme_ ? 2 * b : extreme_;
        off_grid_ += NonzeroHalves(LowHalves(a, b));
        changed_ += NonzeroHalves(bits.word[i] ^ PairAt(group.previous, i));
      }
      ++rounded_;
    }
    return bits;
  }

  UNSTICK_HD uint32_t RoundPair(uint32_t a, uint32_t b,
                                uint32_t dithers) const {
    if constexpr (kFp8) {
      const auto round = [&](uint32_t bits, uint32_t dither) {
        return RoundOrdinaryToFp8(bits & kFp32Magnitude,
                                  Fp8SmallestNormal(exponent_), !kDrawn,
                                  dither);
      };
      return LowHalves(round(a, dithers & 0xFFFF), round(b, dithers >> 16)) |
             (HighHalves(a, b) >> 8 & 0x00800080);
    }
    if (kRule == Rule::kFp16) return OrdinaryPairToFp16(a, b);
    if (kRule == Rule::kNearest)
      return HighHalves(a + NearestDither(a), b + NearestDither(b));
    return HighHalves(a + (dithers & 0xFFFF), b + (dithers >> 16));
  }

  const std::byte* const source_;
  std::byte* const served_;
  const std::byte* const previous_;
  const uint64_t key_;
  const uint64_t tick_;
  const uint32_t nan_margin_;
  const int exponent_;

  Digest digest_;
  // Twice the largest magnitude of a master, or else the kept NaNs' top bits.
  uint32_t extreme_ = 0;
  uint32_t rounded_ = 0;   // Groups.
  uint32_t off_grid_ = 0;  // This and the next are pairs of counts.
  uint32_t changed_ = 0;
};

}  // namespace unstick::cuda

#endif  // UNSTICK_KERNELS_CUDA_WHOLE_GROUPS_H_
