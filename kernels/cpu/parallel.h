// Spreads work over threads that live for one call. No pool outlives it, so
// the library stays safe in processes that fork.
#ifndef UNSTICK_KERNELS_CPU_PARALLEL_H_
#define UNSTICK_KERNELS_CPU_PARALLEL_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace unstick::cpu {

// Work is cut into tasks of about this many elements.
inline constexpr uint64_t kTaskElements = uint64_t{1} << 16;

// The cores that this process may use, up to as many as memory can feed.
int DefaultThreads();

// Calls task(0) to task(tasks - 1), on fewer threads than `threads` if
// `elements` of work would not repay their start.
void ParallelFor(size_t tasks, uint64_t elements, int threads,
                 const std::function<void(size_t)>& task);

// Cuts `rows` runs of `length` into tasks: visit(row, rows, column, length).
template <typename Visit>
void ForEachTask(uint64_t rows, uint64_t length, const Visit& visit) {
  if (length == 0) return;
  const uint64_t step = length < kTaskElements ? kTaskElements / length : 1;
  for (uint64_t row = 0; row < rows; row += step) {
    for (uint64_t column = 0; column < length; column += kTaskElements) {
      visit(row, std::min(step, rows - row), column,
            std::min(kTaskElements, length - column));
    }
  }
}

}  // namespace unstick::cpu

#endif  // UNSTICK_KERNELS_CPU_PARALLEL_H_
