// Compiled to a fat binary, which gpu/ loads through the driver.

#include "kernels/cuda/copy_body.h"
#include "kernels/cuda/pass_body.h"

namespace unstick::cuda {
namespace {

__device__ const LaneWeights kTable;

}  // namespace

// The most blocks to a multiprocessor that need no spills.
constexpr int kBlocksAtOnce = __CUDA_ARCH__ < 1000 ? 3 : 2;

extern "C" __global__ void __launch_bounds__(kThreadsPerTile, kBlocksAtOnce)
    unstick_pass(const Launch<PassJob> launch) {
  // Bytes, since shared memory can have no constructor.
  __shared__ alignas(PassScratch) std::byte scratch[sizeof(PassScratch)];
  const uint64_t index =
      JobOfTile(launch.first_tiles, launch.job_count, blockIdx.x);
  PassBlock({launch.jobs[index], blockIdx.x - launch.first_tiles[index],
             launch.tallies + index},
            launch.draw, kTable, reinterpret_cast<PassScratch&>(scratch));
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
