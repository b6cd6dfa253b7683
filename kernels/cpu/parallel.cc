#include "kernels/cpu/parallel.h"

#include <sched.h>

#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

namespace unstick::cpu {

int DefaultThreads() {
  constexpr int kMost = 8;
  cpu_set_t cores;
  // The call fails only on a machine with more cores than the set can name.
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) return kMost;
  return std::clamp(CPU_COUNT(&cores), 1, kMost);
}

void ParallelFor(size_t tasks, uint64_t elements, int threads,
                 const std::function<void(size_t)>& task) {
  const uint64_t wanted =
      std::min<uint64_t>(std::max(threads, 1), elements / (4 * kTaskElements));
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < tasks; i = next++) task(i);
  };
  std::vector<std::jthread> helpers;
  for (uint64_t i = 1; i < wanted; ++i) {
    try {
      helpers.emplace_back(work);
    } catch (const std::system_error&) {
      break;  // Out of threads: those we have do the same work.
    }
  }
  work();
}

}  // namespace unstick::cpu
