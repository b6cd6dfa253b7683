#include "kernels/cpu/pass.h"

#include "kernels/core/self_check.h"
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
  std::vector<std::byte> memory(SelfCheckBytes(kCpuSelfCheckCount));
  return AgreesWithReference(memory.data(), memory.data(), kCpuSelfCheckCount,
                             SimdPass);
}

}  // namespace unstick::cpu
