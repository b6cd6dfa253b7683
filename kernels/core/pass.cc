#include "kernels/core/pass.h"

namespace unstick {

std::vector<PassJob> PackedJobs(PassJob first, std::span<const Strip> strips) {
  std::vector<PassJob> jobs;
  uint64_t done = 0;
  for (const Strip& strip : strips) {
    const Run run = RunOf(first, 0, done, 0);
    PassJob& job = jobs.emplace_back(first);
    job.strip = strip;
    job.source = run.source;
    job.served = run.served;
    job.previous = run.previous;
    job.source_stride = job.served_stride = strip.length;
    done += strip.count();
  }
  return jobs;
}

}  // namespace unstick
