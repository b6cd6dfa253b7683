// How the CUDA kernels are called: any number of jobs in one launch. A tile is
// one thread block's share of a job.
#ifndef UNSTICK_KERNELS_CUDA_LAUNCH_H_
#define UNSTICK_KERNELS_CUDA_LAUNCH_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/core/copy.h"
#include "kernels/core/gather.h"
#include "kernels/core/pass.h"

namespace unstick::cuda {

inline constexpr char kPassKernel[] = "unstick_pass";  // Takes Launch<PassJob>.
inline constexpr char kCopyKernel[] = "unstick_copy";  // Takes Launch<CopyJob>.
inline constexpr char kGatherKernel[] = "unstick_gather";  // Takes Gathering.
inline constexpr uint32_t kThreadsPerTile = 256;

// Every pointer here, and in the jobs, is one that the GPU can follow.
template <typename Job>
struct Launch {
  const Job* jobs;
  uint64_t job_count;
  const uint64_t* first_tiles;  // FirstTiles() of the jobs.
  // For a pass only. Each job's tally is merged into, so starts as Tally{}.
  Draw draw;
  Tally* tallies;
};

// Each thread replaces one pick with the bits that it names.
struct Gathering {
  const std::byte* chunk;
  uint32_t* picks;
  uint64_t count;
};

UNSTICK_HD void GatherBody(const Gathering& launch, uint64_t tile,
                           uint32_t thread) {
  const uint64_t i = tile * kThreadsPerTile + thread;
  if (i < launch.count) {
    launch.picks[i] = Gathered(launch.chunk, launch.picks[i]);
  }
}

// The first tile of each job, and then the number of tiles.
template <typename Job>
std::vector<uint64_t> FirstTiles(std::span<const Job> jobs,
                                 uint64_t (*tiles_of)(const Job&)) {
  std::vector<uint64_t> first = {0};
  for (const Job& job : jobs) first.push_back(first.back() + tiles_of(job));
  return first;
}

UNSTICK_HD uint64_t JobOfTile(const uint64_t* first_tiles, uint64_t jobs,
                              uint64_t tile) {
  uint64_t low = 0;
  for (uint64_t high = jobs; high - low > 1;) {
    const uint64_t middle = (low + high) / 2;
    if (first_tiles[middle] <= tile) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

struct alignas(16) Quad {
  uint32_t word[4];
};

}  // namespace unstick::cuda

#endif  // UNSTICK_KERNELS_CUDA_LAUNCH_H_
