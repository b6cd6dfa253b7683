// The vectorised half of the delta code: one bit for each 16-bit word.
//
// While its master stays put, a new draw can move a served weight only by one
// step, and only the way that its dither moved. Such a change is a flip. Both
// ends can compute the dithers, so one bit says all there is to say of it.
#ifndef UNSTICK_KERNELS_DELTA_FLIPS_H_
#define UNSTICK_KERNELS_DELTA_FLIPS_H_

#include <array>
#include <cstddef>
#include <cstdint>

namespace unstick::delta {

inline constexpr size_t kBlockWords = 16384;

// Bit i is for word i of a block. Vectors may touch the spare element.
using Marks = std::array<uint64_t, kBlockWords / 64 + 1>;

// The two draws of some packed weights, which lie in their tensor as in a
// Strip: from index `first`, in runs of `length` that start `stride` apart.
struct Redraw {
  uint64_t key = 0;
  uint64_t base_tick = 0;
  uint64_t next_tick = 0;
  uint64_t first = 0;
  uint64_t length = 1;
  uint64_t stride = 0;
};

// A block's place among those weights.
struct Words {
  uint64_t start = 0;
  size_t count = 0;
};

// These two need `marks` clear. The first returns how many it has set.
size_t MarkChanges(const std::byte* base, const std::byte* next, size_t count,
                   Marks& marks);
void MarkFlips(const Redraw& redraw, Words words, const std::byte* base,
               const std::byte* next, Marks& marks);

void ApplyFlips(const Redraw& redraw, Words words, const Marks& marks,
                std::byte* data);

}  // namespace unstick::delta

#endif  // UNSTICK_KERNELS_DELTA_FLIPS_H_
