#include "kernels/cpu/pass.h"

#include "kernels/core/reference.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/simd.h"

namespace unstick::cpu {
namespace {

struct Tasks {
  std::vector<PassJob> parts;
  std::vector<size_t> job_of_part;
  uint64_t elements = 0;
};

Tasks Split(std::span<const PassJob> jobs) {
  Tasks tasks;
  tasks.parts.reserve(jobs.size());
  for (size_t i = 0; i < jobs.size(); ++i) {
    const PassJob& job = jobs[i];
    tasks.elements += job.strip.count();
    ForEachTask(
        job.strip.rows, job.strip.length,
        [&](uint64_t row, uint64_t rows, uint64_t column, uint64_t length) {
          const Run run = RunOf(job, row, column, length);
          PassJob& part = tasks.parts.emplace_back(job);
          part.strip = {run.first, length, rows, job.strip.stride};
          part.source = run.source;
          part.served = run.served;
          part.previous = run.previous;
          tasks.job_of_part.push_back(i);
        });
  }
  return tasks;
}

}  // namespace

std::vector<Tally> RunPass(std::span<const PassJob> jobs, Draw draw,
                           int threads) {
  const Tasks tasks = Split(jobs);
  std::vector<Tally> of_part(tasks.parts.size());
  ParallelFor(tasks.parts.size(), tasks.elements, threads,
              [&](size_t i) { of_part[i] = SimdPass(tasks.parts[i], draw); });
  std::vector<Tally> of_job(jobs.size());
  for (size_t i = 0; i < of_part.size(); ++i) {
    of_job[tasks.job_of_part[i]].Merge(of_part[i]);
  }
  return of_job;
}

void RoundOnly(std::span<const PassJob> jobs, Draw draw, int threads) {
  const Tasks tasks = Split(jobs);
  ParallelFor(tasks.parts.size(), tasks.elements, threads,
              [&](size_t i) { SimdRound(tasks.parts[i], draw); });
}

bool PassesSelfCheck() {
  constexpr uint32_t kCount = 3 * kDigestBlock;
  std::vector<uint32_t> masters(kCount);
  std::vector<uint16_t> previous(kCount);
  for (uint32_t i = 0; i < kCount; ++i) {
    masters[i] = LaneWeight(i) & (i % 5 == 0 ? 0xBFFF0000 : 0xBFFFFFFF);
    previous[i] = masters[i] >> 16;
  }
  masters.back() = kFp32Infinity;

  for (bool nearest : {false, true}) {
    const Draw draw = {.nearest = nearest, .tick = 0x100000007};
    std::vector<uint16_t> expected(kCount);
    std::vector<uint16_t> actual(kCount);
    PassJob job = {
        .strip = {(uint64_t{1} << 35) - 1003, kCount},
        .rounded = true,
        .key = TensorKey("self-check", 1),
        .source = reinterpret_cast<const std::byte*>(masters.data()),
        .served = reinterpret_cast<std::byte*>(expected.data()),
        .previous = reinterpret_cast<const std::byte*>(previous.data())};
    const Tally tally = ReferencePass(job, draw);
    job.served = reinterpret_cast<std::byte*>(actual.data());
    if (SimdPass(job, draw) != tally || actual != expected) return false;
  }
  return true;
}

}  // namespace unstick::cpu
