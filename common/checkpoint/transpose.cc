#include "checkpoint/transpose.h"

#include <algorithm>
#include <cstring>

namespace unstick {

std::vector<std::byte> Transposed(std::span<const std::byte> matrix,
                                  uint64_t rows, uint64_t columns) {
  constexpr uint64_t kBand = 32;  // Rows that stay in the cache together.
  std::vector<std::byte> result(matrix.size());
  if (matrix.empty()) return result;
  const uint64_t size = matrix.size() / rows / columns;
  for (uint64_t band = 0; band < rows; band += kBand) {
    for (uint64_t column = 0; column < columns; ++column) {
      for (uint64_t row = band; row < std::min(rows, band + kBand); ++row) {
        std::memcpy(&result[(column * rows + row) * size],
                    &matrix[(row * columns + column) * size], size);
      }
    }
  }
  return result;
}

}  // namespace unstick
