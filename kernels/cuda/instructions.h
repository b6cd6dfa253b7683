// The few operations for which the GPU has instructions of its own, each beside
// its meaning in plain C++. All else in this folder is the same code on the
// host, where the tests run it.
#ifndef UNSTICK_KERNELS_CUDA_INSTRUCTIONS_H_
#define UNSTICK_KERNELS_CUDA_INSTRUCTIONS_H_

#include <atomic>
#include <cstdint>

#include "kernels/core/rounding.h"
#include "kernels/cuda/launch.h"

#ifdef __CUDA_ARCH__
#define UNSTICK_ROLLED _Pragma("unroll 1")
#else
#define UNSTICK_ROLLED
#endif

namespace unstick::cuda {

// Runs `step` in each thread of a block, and waits for them all.
template <typename Step>
UNSTICK_HD void InEachThread(const Step& step) {
#ifdef __CUDA_ARCH__
  step(threadIdx.x);
  __syncthreads();
#else
  // Not in their order, since a GPU keeps none.
  for (uint32_t i = 0; i < kThreadsPerTile; ++i) step(i * 77 % kThreadsPerTile);
#endif
}

// On the host the typed access lets UBSan check the alignment.
UNSTICK_HD Quad LoadQuad(const void* from) {
#ifdef __CUDA_ARCH__
  const uint4 value = __ldg(static_cast<const uint4*>(from));
  return {{value.x, value.y, value.z, value.w}};
#else
  return *static_cast<const Quad*>(from);
#endif
}

UNSTICK_HD void StoreQuad(const Quad& value, void* to) {
#ifdef __CUDA_ARCH__
  __stwb(static_cast<uint4*>(to), make_uint4(value.word[0], value.word[1],
                                             value.word[2], value.word[3]));
#else
  *static_cast<Quad*>(to) = value;
#endif
}

// Eight bytes, into the first two words.
UNSTICK_HD Quad LoadHalfQuad(const void* from) {
#ifdef __CUDA_ARCH__
  const uint2 value = __ldg(static_cast<const uint2*>(from));
  return {{value.x, value.y, 0, 0}};
#else
  const uint64_t value = *static_cast<const uint64_t*>(from);
  return {{Low32(value), High32(value), 0, 0}};
#endif
}

// A pair is two 16-bit values in one word, the first in its low half.
UNSTICK_HD uint32_t LowHalves(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return __byte_perm(a, b, 0x5410);
#else
  return (a & 0xFFFF) | (b << 16);
#endif
}

UNSTICK_HD uint32_t HighHalves(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return __byte_perm(a, b, 0x7632);
#else
  return (a >> 16) | (b & 0xFFFF0000);
#endif
}

// The pair that two of the word's bytes make: the first two, or the last.
UNSTICK_HD uint32_t BytesAsPair(uint32_t word, bool last) {
#ifdef __CUDA_ARCH__
  return __byte_perm(word, 0, last ? 0x4342 : 0x4140);
#else
  if (last) word >>= 16;
  return (word & 0xFF) | (word & 0xFF00) << 8;
#endif
}

// Stores the low byte of each of its eight 16-bit values.
UNSTICK_HD void StoreLowBytes(const Quad& value, void* to) {
#ifdef __CUDA_ARCH__
  __stwb(static_cast<uint2*>(to),
         make_uint2(__byte_perm(value.word[0], value.word[1], 0x6420),
                    __byte_perm(value.word[2], value.word[3], 0x6420)));
#else
  uint64_t bytes = 0;
  for (uint32_t i = 0; i < 8; ++i) {
    bytes |= uint64_t{value.word[i / 2] >> 16 * (i % 2) & 0xFF} << 8 * i;
  }
  *static_cast<uint64_t*>(to) = bytes;
#endif
}

// 1 in each half that is not 0.
UNSTICK_HD uint32_t NonzeroHalves(uint32_t pair) {
#ifdef __CUDA_ARCH__
  return __vminu2(pair, 0x10001);
#else
  return ((pair & 0xFFFF) != 0 ? 1 : 0) | (pair > 0xFFFF ? 0x10000 : 0);
#endif
}

UNSTICK_HD uint32_t OrdinaryPairToFp16(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;"
      : "=r"(pair)
      : "f"(__uint_as_float(b)), "f"(__uint_as_float(a)));
  return pair;
#else
  return LowHalves(RoundOrdinaryToFp16(a), RoundOrdinaryToFp16(b));
#endif
}

// Returns what it held before.
UNSTICK_HD uint64_t AtomicAdd(uint64_t& total, uint64_t term) {
#ifdef __CUDA_ARCH__
  return atomicAdd(reinterpret_cast<unsigned long long*>(&total), term);
#else
  return std::atomic_ref(total).fetch_add(term);
#endif
}

UNSTICK_HD void AtomicMin(uint64_t& least, uint64_t value) {
#ifdef __CUDA_ARCH__
  atomicMin(reinterpret_cast<unsigned long long*>(&least), value);
#else
  const std::atomic_ref shared(least);
  for (uint64_t seen = shared;
       value < seen && !shared.compare_exchange_weak(seen, value);) {
  }
#endif
}

}  // namespace unstick::cuda

#endif  // UNSTICK_KERNELS_CUDA_INSTRUCTIONS_H_
