// Puts the kernels and their tables of jobs on a stream. The context must be
// current, and the last launch must have finished before the next.
#ifndef UNSTICK_GPU_CUDA_LAUNCHER_H_
#define UNSTICK_GPU_CUDA_LAUNCHER_H_

#include <memory>
#include <span>
#include <vector>

#include "base/file.h"
#include "gpu/cuda/memory.h"

namespace unstick::gpu {

// Host pages that the GPU can address.
struct PinnedPages {
  static absl::StatusOr<std::unique_ptr<PinnedPages>> Create(
      const Context& context, uint64_t size);

  Mapping host;
  std::unique_ptr<Memory> pinned;
};

class Launcher {
 public:
  static absl::StatusOr<std::unique_ptr<Launcher>> Load(const Context& context);

  // The picks are those of kernels/core/gather.h, in `chunk`.
  absl::Status EnqueuePass(std::span<const PassJob> jobs, Draw draw,
                           const std::byte* chunk,
                           std::span<const uint32_t> picks, CUstream stream);
  // Of the last pass, once the stream has finished. `picks` get their bits.
  std::vector<Tally> Results(size_t jobs, std::span<uint32_t> picks) const;

  absl::Status EnqueueCopy(std::span<const CopyJob> jobs, CUstream stream);

 private:
  explicit Launcher(const Context& context) : context_(context) {}

  absl::Status MakeRoom(uint64_t bytes);
  // Sends the table to the GPU, and launches the jobs.
  template <typename Job>
  absl::Status Enqueue(CUfunction kernel, std::span<const Job> jobs,
                       uint64_t (*tiles_of)(const Job&), Draw draw,
                       size_t tallies, std::span<const uint32_t> picks,
                       CUstream stream);

  const Context& context_;
  CUfunction pass_ = nullptr;
  CUfunction copy_ = nullptr;
  CUfunction gather_ = nullptr;
  // Each holds the tallies, the picks, the jobs and the jobs' first tiles.
  std::unique_ptr<PinnedPages> host_table_;
  std::unique_ptr<Memory> device_table_;
};

// Copies between the GPU and host memory, which need not be pinned.
absl::Status EnqueueTransfer(const CopyJob& job, Direction direction,
                             CUstream stream);

}  // namespace unstick::gpu

#endif  // UNSTICK_GPU_CUDA_LAUNCHER_H_
