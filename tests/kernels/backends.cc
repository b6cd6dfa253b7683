#include "tests/kernels/backends.h"

#include <hwy/targets.h>

#include <algorithm>

#include "kernels/core/reference.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/pass.h"
#include "kernels/cpu/simd.h"
#include "kernels/cuda/pass_body.h"

namespace unstick::testing {
namespace {

std::vector<Tally> RunReference(std::span<const PassJob> jobs, Draw draw) {
  std::vector<Tally> tallies;
  for (const PassJob& job : jobs) tallies.push_back(ReferencePass(job, draw));
  return tallies;
}

// The CUDA kernel's grid, last tile first, with several blocks at a time.
std::vector<Tally> RunCudaBlocks(std::span<const PassJob> jobs, Draw draw) {
  static constexpr LaneWeights kTable;
  const std::vector<uint64_t> first = cuda::FirstTiles(jobs, cuda::PassTiles);
  std::vector<Tally> tallies(jobs.size());
  const uint64_t tiles = first.back();
  cpu::ParallelFor(
      tiles, tiles * cpu::kTaskElements, /*threads=*/3, [&](size_t i) {
        const uint64_t tile = tiles - 1 - i;
        const uint64_t job = cuda::JobOfTile(first.data(), jobs.size(), tile);
        cuda::PassScratch scratch;
        std::ranges::fill(std::as_writable_bytes(std::span(&scratch, 1)),
                          std::byte{0xCD});
        cuda::PassBlock({jobs[job], tile - first[job], &tallies[job]}, draw,
                        kTable, scratch);
      });
  return tallies;
}

std::vector<Tally> RunHighway(std::span<const PassJob> jobs, Draw draw) {
  return cpu::RunPass(jobs, draw, /*threads=*/3);
}

}  // namespace

std::vector<Backend> AllBackends() {
  std::vector<Backend> backends = {{"Reference", RunReference},
                                   {"CudaBlocksOnHost", RunCudaBlocks}};
  for (int64_t targets = HWY_TARGETS; targets != 0; targets &= targets - 1) {
    const int64_t target = targets & -targets;
    backends.push_back({hwy::TargetName(target), RunHighway, target});
  }
  return backends;
}

void BackendTest::SetUp() {
  const Backend& backend = GetParam();
  if (backend.target == 0) return;
  if ((hwy::SupportedTargets() & backend.target) == 0) {
    GTEST_SKIP() << "this processor has no " << backend.name;
  }
  hwy::SetSupportedTargetsForTest(backend.target);
  ASSERT_EQ(cpu::SimdTarget(), backend.name);
}

void BackendTest::TearDown() { hwy::SetSupportedTargetsForTest(0); }

Tally BackendTest::Pass(std::span<const PassJob> jobs, Draw draw) {
  Tally total;
  for (const Tally& tally : GetParam().run(jobs, draw)) total.Merge(tally);
  return total;
}

}  // namespace unstick::testing
