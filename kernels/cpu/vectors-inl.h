// Vector types, unaligned access and shuffles. Compiled once per Highway
// target.
#if defined(UNSTICK_KERNELS_CPU_VECTORS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef UNSTICK_KERNELS_CPU_VECTORS_INL_H_
#undef UNSTICK_KERNELS_CPU_VECTORS_INL_H_
#else
#define UNSTICK_KERNELS_CPU_VECTORS_INL_H_
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>

// Highway's one-lane target cannot view a vector as lanes of another width,
// and scalable vectors cannot be members of a struct. There the per-element
// code does all the work.
#undef UNSTICK_VECTORS
#define UNSTICK_VECTORS \
  (HWY_TARGET != HWY_SCALAR && (HWY_ARCH_X86 || HWY_TARGET == HWY_NEON))

HWY_BEFORE_NAMESPACE();
namespace unstick::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

#if UNSTICK_VECTORS
using D16 = hn::ScalableTag<uint16_t>;
using D32 = hn::ScalableTag<uint32_t>;
using D64 = hn::ScalableTag<uint64_t>;
using V16 = hn::Vec<D16>;
using V32 = hn::Vec<D32>;
using V64 = hn::Vec<D64>;

template <typename D>
HWY_INLINE hn::Vec<D> LoadBytes(D d, const void* from) {
  return hn::BitCast(d, hn::LoadU(hn::Repartition<uint8_t, D>(),
                                  static_cast<const uint8_t*>(from)));
}

template <typename D>
HWY_INLINE void StoreBytes(hn::Vec<D> value, D /*d*/, void* to) {
  const hn::Repartition<uint8_t, D> bytes;
  hn::StoreU(hn::BitCast(bytes, value), bytes, static_cast<uint8_t*>(to));
}

// As an integer, since the address may lie past the end of the tensor.
HWY_INLINE void PrefetchAt(const std::byte* base, size_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  hwy::Prefetch(reinterpret_cast<const char*>(address));
}

// Loads narrower values into 32-bit lanes.
template <typename Bits = uint16_t>
HWY_INLINE V32 LoadWidened(const void* from) {
  return hn::PromoteTo(D32(), LoadBytes(hn::Rebind<Bits, D32>(), from));
}

// Moves each odd lane to the even one below it, where MulEven reads.
HWY_INLINE V32 OddToEven(V32 lanes) { return hn::Shuffle2301(lanes); }

// In each 128-bit block: the even (0) or odd (1) lanes of `a`, then of `b`.
// Highway has this only across whole vectors, which costs a second shuffle.
template <int kOdd>
HWY_INLINE V32 PickInBlocks(V32 a, V32 b) {
#if HWY_MAX_BYTES == 16
  return kOdd == 1 ? hn::ConcatOdd(D32(), b, a) : hn::ConcatEven(D32(), b, a);
#else
  constexpr int kOrder = kOdd == 1 ? 0xDD : 0x88;
  const hn::ScalableTag<float> d;
  const auto x = hn::BitCast(d, a).raw;
  const auto y = hn::BitCast(d, b).raw;
#if HWY_MAX_BYTES == 32
  return hn::BitCast(D32(), hn::Vec256<float>{_mm256_shuffle_ps(x, y, kOrder)});
#else
  return hn::BitCast(D32(), hn::Vec512<float>{_mm512_shuffle_ps(x, y, kOrder)});
#endif
#endif
}
#endif

}  // namespace unstick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
