// The three kinds of gpu::Memory. The context must be current in each call.
#ifndef UNSTICK_GPU_CUDA_MEMORY_H_
#define UNSTICK_GPU_CUDA_MEMORY_H_

#include <memory>
#include <span>

#include "gpu/cuda/driver.h"
#include "gpu/gpu.h"

namespace unstick::gpu {

using MemoryOr = absl::StatusOr<std::unique_ptr<Memory>>;

MemoryOr AllocateMemory(const Context& context, uint64_t size);
MemoryOr ImportMemory(const Context& context, int fd, uint64_t size,
                      bool writable);
MemoryOr PinMemory(const Context& context, std::span<std::byte> host,
                   bool writable = true);

}  // namespace unstick::gpu

#endif  // UNSTICK_GPU_CUDA_MEMORY_H_
