// Compiled to a fat binary, which gpu/ loads through the driver.

#include <cub/block/block_reduce.cuh>
#include <cuda/atomic>

#include "kernels/cuda/copy_body.h"
#include "kernels/cuda/pass_body.h"

namespace unstick::cuda {
namespace {

__device__ const LaneWeights kTable;

using Atomic = ::cuda::atomic_ref<uint64_t, ::cuda::thread_scope_device>;
constexpr auto kRelaxed = ::cuda::memory_order_relaxed;

__device__ void AddIfAny(uint64_t& total, uint64_t count) {
  if (count != 0) Atomic(total).fetch_add(count, kRelaxed);
}

__device__ void MergeAtomically(Tally& total, const Tally& part) {
  // Whoever wraps the low word carries, so the order does not matter.
  const uint64_t before =
      Atomic(total.digest.low).fetch_add(part.digest.low, kRelaxed);
  const uint64_t carry = before + part.digest.low < before ? 1 : 0;
  AddIfAny(total.digest.high, part.digest.high + carry);
  AddIfAny(total.changed, part.changed);
  AddIfAny(total.on_grid, part.on_grid);
  AddIfAny(total.saturated, part.saturated);
  if (part.non_finite != 0) {
    AddIfAny(total.non_finite, part.non_finite);
    Atomic(total.first_non_finite).fetch_min(part.first_non_finite, kRelaxed);
  }
}

struct MergeTallies {
  __device__ Tally operator()(Tally a, const Tally& b) const {
    a.Merge(b);
    return a;
  }
};

}  // namespace

// The most blocks to a multiprocessor that need no spills.
constexpr int kBlocksAtOnce = __CUDA_ARCH__ < 1000 ? 3 : 2;

extern "C" __global__ void __launch_bounds__(kThreadsPerTile, kBlocksAtOnce)
    unstick_pass(const Launch<PassJob> launch) {
  using Reduce = cub::BlockReduce<Tally, kThreadsPerTile>;
  __shared__ Reduce::TempStorage storage;

  const uint64_t index =
      JobOfTile(launch.first_tiles, launch.job_count, blockIdx.x);
  const PassJob job = launch.jobs[index];
  const Tally mine =
      PassBody(job, launch.draw, blockIdx.x - launch.first_tiles[index],
               threadIdx.x, kTable);
  const Tally tile = Reduce(storage).Reduce(mine, MergeTallies());
  if (threadIdx.x == 0) MergeAtomically(launch.tallies[index], tile);
}

extern "C" __global__ void __launch_bounds__(kThreadsPerTile)
    unstick_copy(const Launch<CopyJob> launch) {
  const uint64_t index =
      JobOfTile(launch.first_tiles, launch.job_count, blockIdx.x);
  const CopyJob job = launch.jobs[index];
  CopyBody(job, blockIdx.x - launch.first_tiles[index], threadIdx.x);
}

extern "C" __global__ void __launch_bounds__(kThreadsPerTile)
    unstick_gather(const Gathering launch) {
  GatherBody(launch, blockIdx.x, threadIdx.x);
}

}  // namespace unstick::cuda
