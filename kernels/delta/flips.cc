#include "kernels/delta/flips.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/delta/flips.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "kernels/cpu/dither-inl.h"

HWY_BEFORE_NAMESPACE();
namespace unstick::cpu::HWY_NAMESPACE {

using delta::Marks;
using delta::Redraw;
using delta::Words;

HWY_INLINE uint16_t WordAt(const std::byte* data, size_t at) {
  return LoadUnaligned<uint16_t>(data + 2 * at);
}

HWY_INLINE void Mark(Marks& marks, size_t at, bool set) {
  marks[at / 64] |= uint64_t{set} << (at % 64);
}

// What a flip adds to each word's bits: 1 where its dither rose, and else -1.
// Meanwhile it prefetches the next block, of the weights in one or two buffers.
void FindSteps(const Redraw& redraw, Words words, const std::byte* one,
               const std::byte* other, uint16_t* steps) {
  Dithers of_base(redraw.key, redraw.base_tick);
  Dithers of_next(redraw.key, redraw.next_tick);
  for (size_t done = 0; done < words.count;) {
    const uint64_t row = (words.start + done) / redraw.length;
    const uint64_t column = (words.start + done) % redraw.length;
    const uint64_t first = redraw.first + row * redraw.stride + column;
    const auto length =
        std::min<uint64_t>({redraw.length - column, words.count - done,
                            kDigestBlock - first % kDigestBlock});
    const auto tile = [&](const std::byte* weights) {
      auto* cached = reinterpret_cast<std::byte*>(steps);
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(weights) +
                              2 * (delta::kBlockWords + done);
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it is never followed.
      return Run{first, length, cached, reinterpret_cast<std::byte*>(ahead),
                 nullptr};
    };
    const uint16_t* before = of_base.For(tile(one));
    const uint16_t* after = of_next.For(tile(other));
    for (size_t at = 0; at < length; ++at) {
      steps[done + at] = after[at] > before[at] ? 1 : 0xFFFF;
    }
    done += length;
  }
}

size_t Changes(const std::byte* base, const std::byte* next, size_t count,
               Marks& marks) {
  size_t at = 0;
#if UNSTICK_VECTORS
  auto* bytes = reinterpret_cast<uint8_t*>(marks.data());
  for (; at + HWY_LANES(uint16_t) <= count; at += HWY_LANES(uint16_t)) {
    const auto same = hn::Eq(LoadBytes(D16(), base + 2 * at),
                             LoadBytes(D16(), next + 2 * at));
    hn::StoreMaskBits(D16(), hn::Not(same), bytes + at / 8);
  }
#endif
  for (; at < count; ++at)
    Mark(marks, at, WordAt(base, at) != WordAt(next, at));
  size_t changes = 0;
  for (size_t i = 0; i * 64 < count; ++i) changes += hwy::PopCount(marks[i]);
  return changes;
}

void Flips(const Redraw& redraw, Words words, const std::byte* base,
           const std::byte* next, Marks& marks) {
  alignas(64) uint16_t steps[delta::kBlockWords];
  FindSteps(redraw, words, base, next, steps);
  size_t at = 0;
#if UNSTICK_VECTORS
  auto* bytes = reinterpret_cast<uint8_t*>(marks.data());
  for (; at + HWY_LANES(uint16_t) <= words.count; at += HWY_LANES(uint16_t)) {
    const V16 flipped =
        LoadBytes(D16(), base + 2 * at) + hn::Load(D16(), steps + at);
    hn::StoreMaskBits(D16(), hn::Eq(flipped, LoadBytes(D16(), next + 2 * at)),
                      bytes + at / 8);
  }
#endif
  for (; at < words.count; ++at) {
    const auto flipped = static_cast<uint16_t>(WordAt(base, at) + steps[at]);
    Mark(marks, at, flipped == WordAt(next, at));
  }
}

void Apply(const Redraw& redraw, Words words, const Marks& marks,
           std::byte* data) {
  alignas(64) uint16_t steps[delta::kBlockWords];
  FindSteps(redraw, words, data, data, steps);
  size_t at = 0;
#if UNSTICK_VECTORS
  const auto* bytes = reinterpret_cast<const uint8_t*>(marks.data());
  for (; at + HWY_LANES(uint16_t) <= words.count; at += HWY_LANES(uint16_t)) {
    const V16 step = hn::IfThenElseZero(hn::LoadMaskBits(D16(), bytes + at / 8),
                                        hn::Load(D16(), steps + at));
    StoreBytes(LoadBytes(D16(), data + 2 * at) + step, D16(), data + 2 * at);
  }
#endif
  for (; at < words.count; ++at) {
    if (((marks[at / 64] >> (at % 64)) & 1) == 0) continue;
    StoreUnaligned(static_cast<uint16_t>(WordAt(data, at) + steps[at]),
                   data + 2 * at);
  }
}

}  // namespace unstick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace unstick::cpu {

HWY_EXPORT(Changes);
HWY_EXPORT(Flips);
HWY_EXPORT(Apply);

}  // namespace unstick::cpu

namespace unstick::delta {

// Highway's dispatch names its tables without a namespace.
using namespace cpu;  // NOLINT(google-build-using-namespace)

size_t MarkChanges(const std::byte* base, const std::byte* next, size_t count,
                   Marks& marks) {
  return HWY_DYNAMIC_DISPATCH(Changes)(base, next, count, marks);
}

void MarkFlips(const Redraw& redraw, Words words, const std::byte* base,
               const std::byte* next, Marks& marks) {
  HWY_DYNAMIC_DISPATCH(Flips)(redraw, words, base, next, marks);
}

void ApplyFlips(const Redraw& redraw, Words words, const Marks& marks,
                std::byte* data) {
  HWY_DYNAMIC_DISPATCH(Apply)(redraw, words, marks, data);
}

}  // namespace unstick::delta
#endif
