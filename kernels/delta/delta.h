// The lossless delta code of docs/cluster.md, for packed pieces in host memory.
#ifndef UNSTICK_KERNELS_DELTA_DELTA_H_
#define UNSTICK_KERNELS_DELTA_DELTA_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "kernels/delta/flips.h"

namespace unstick::delta {

// For unstick.v1.Base. Another code would need another number.
inline constexpr uint32_t kFormat = 1;

struct Change {
  const std::byte* base = nullptr;  // Null: the receiver may hold anything.
  std::span<const std::byte> next = {};
  // Only makes the code shorter, if the weights were rounded with these draws.
  std::optional<Redraw> redraw = {};
};

// The result depends on neither `threads` nor the instruction set.
std::string Encode(std::span<const Change> changes, int threads);

// Turns each piece from its base into the next version. It is safe on any
// bytes; if they are no code for such pieces it returns false, and may have
// changed some.
[[nodiscard]] bool Apply(std::span<const std::byte> code,
                         std::span<const std::span<std::byte>> pieces,
                         int threads);

}  // namespace unstick::delta

#endif  // UNSTICK_KERNELS_DELTA_DELTA_H_
