// The fused pass on device memory: any number of jobs in one launch.
#ifndef UNSTICK_KERNELS_CUDA_PASS_H_
#define UNSTICK_KERNELS_CUDA_PASS_H_

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/core/pass.h"

namespace unstick::cuda {

// Every pointer here, and in the jobs, addresses device memory.
struct PassLaunch {
  const PassJob* jobs;
  uint64_t job_count;
  const uint64_t* first_tiles;  // FirstTiles() of the jobs.
  uint64_t tile_count;          // Its last number.
  Draw draw;
  Tally* tallies;  // One for each job, merged into: start each as Tally{}.
};

// Enqueues the pass. It has finished once the stream has.
cudaError_t EnqueuePass(const PassLaunch& launch, cudaStream_t stream);

}  // namespace unstick::cuda

#endif  // UNSTICK_KERNELS_CUDA_PASS_H_
