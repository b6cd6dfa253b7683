// A thread's pass over the whole groups of an aligned job, 16 bytes at a time.
// It has loads in flight while it computes, and makes no choice for an element.
#ifndef UNSTICK_KERNELS_CUDA_WHOLE_GROUPS_H_
#define UNSTICK_KERNELS_CUDA_WHOLE_GROUPS_H_

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/walks.h"

namespace unstick::cuda {

enum class Rule : uint8_t { kDrawn, kNearest, kFp16, kKept };

template <Rule kRule>
class WholeGroups {
 public:
  UNSTICK_HD WholeGroups(const PassJob& job, uint64_t tick)
      : source_(job.source),
        served_(job.served),
        previous_(job.previous),
        key_(job.key),
        tick_(tick),
        // Added to a pair of magnitudes, it sets the top bit of each NaN.
        nan_margin_(job.dtype == Dtype::kBfloat16  ? 0x007F007F
                    : job.dtype == Dtype::kFloat16 ? 0x03FF03FF
                                                   : 0) {}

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
    constexpr uint32_t kLimit =
        kRule == Rule::kFp16 ? kLargestOrdinaryFp16 : kLargestOrdinary;
    if (kKept ? (extreme_ & 0x80008000) != 0 : extreme_ > 2 * kLimit)
      return false;
    tally.digest = digest_;
    tally.on_grid = 8 * rounded_ - SumOfHalves(off_grid_);
    tally.changed = previous_ != nullptr ? SumOfHalves(changed_) : 0;
    return true;
  }

 private:
  static constexpr bool kKept = kRule == Rule::kKept;

  struct Loaded {
    Quad source[kKept ? 1 : 2] = {};
    Quad previous = {};
  };
  // Kept groups are a third of the size, so more of them are loaded at once.
  static constexpr uint32_t kBatchSize = kKept ? 4 : 1;
  static constexpr uint32_t kBatches =
      (kKept ? kKeptGroupsPerThread : kRoundedGroupsPerThread) / kBatchSize;
  using Batch = Loaded[kBatchSize];

  UNSTICK_HD static uint32_t SumOfHalves(uint32_t pair) {
    return (pair & 0xFFFF) + (pair >> 16);
  }

  template <typename Walk>
  UNSTICK_HD void Load(Walk& walk, Batch& batch) const {
    UNSTICK_UNROLL
    for (Loaded& group : batch) {
      const Place place = walk.Next();
      if (!place.whole) continue;
      const std::byte* from = source_ + (kKept ? 2 : 4) * place.source;
      group.source[0] = LoadQuad(from);
      if constexpr (!kKept) {
        group.source[1] = LoadQuad(from + 16);
        if (previous_ != nullptr)
          group.previous = LoadQuad(previous_ + 2 * place.served);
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
      if (served_ != nullptr) StoreQuad(bits, served_ + 2 * place.served);
      digest_.Add(walk.Term(place, bits));
    }
  }

  UNSTICK_HD Quad Served(const Loaded& group, uint64_t index) {
    Quad bits = group.source[0];
    if constexpr (kKept) {
      UNSTICK_UNROLL
      for (const uint32_t pair : bits.word)
        extreme_ |= (pair & 0x7FFF7FFF) + nan_margin_;
    } else {
      const PhiloxWords dithers = kRule == Rule::kDrawn
                                      ? DitherBlock(key_, tick_, index / 8)
                                      : PhiloxWords{};
      UNSTICK_UNROLL
      for (uint32_t i = 0; i < 4; ++i) {
        const uint32_t a = group.source[i / 2].word[2 * i % 4];
        const uint32_t b = group.source[i / 2].word[2 * i % 4 + 1];
        bits.word[i] = RoundPair(a, b, dithers.word[i]);
        extreme_ = 2 * a > extreme_ ? 2 * a : extreme_;
        extreme_ = 2 * b > extreme_ ? 2 * b : extreme_;
        off_grid_ += NonzeroHalves(LowHalves(a, b));
        changed_ += NonzeroHalves(bits.word[i] ^ group.previous.word[i]);
      }
      ++rounded_;
    }
    return bits;
  }

  UNSTICK_HD static uint32_t RoundPair(uint32_t a, uint32_t b,
                                       uint32_t dithers) {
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

  Digest digest_;
  // Twice the largest magnitude of a master, or else the kept NaNs' top bits.
  uint32_t extreme_ = 0;
  uint32_t rounded_ = 0;   // Groups.
  uint32_t off_grid_ = 0;  // This and the next are pairs of counts.
  uint32_t changed_ = 0;
};

}  // namespace unstick::cuda

#endif  // UNSTICK_KERNELS_CUDA_WHOLE_GROUPS_H_
