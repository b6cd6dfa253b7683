// Reads single masters out of a chunk, for the sample of the statistics.
#ifndef UNSTICK_KERNELS_CORE_GATHER_H_
#define UNSTICK_KERNELS_CORE_GATHER_H_

#include <cstddef>
#include <cstdint>

#include "kernels/core/portable.h"

namespace unstick {

// An element's offset in bytes, which is even, plus 1 if it is bf16.
UNSTICK_HD constexpr uint32_t PickOf(uint64_t offset, bool bf16) {
  return static_cast<uint32_t>(offset) | (bf16 ? 1 : 0);
}

// The fp32 bits of that element.
UNSTICK_HD uint32_t Gathered(const std::byte* chunk, uint32_t pick) {
  if (pick % 2 == 0) return LoadUnaligned<uint32_t>(chunk + pick);
  return uint32_t{LoadUnaligned<uint16_t>(chunk + pick - 1)} << 16;
}

}  // namespace unstick

#endif  // UNSTICK_KERNELS_CORE_GATHER_H_
