// Swaps the rows and columns of one matrix.
#ifndef UNSTICK_CHECKPOINT_TRANSPOSE_H_
#define UNSTICK_CHECKPOINT_TRANSPOSE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace unstick {

std::vector<std::byte> Transposed(std::span<const std::byte> matrix,
                                  uint64_t rows, uint64_t columns);

}  // namespace unstick

#endif  // UNSTICK_CHECKPOINT_TRANSPOSE_H_
