// The code of one block, of up to kBlockWords 16-bit words.
#ifndef UNSTICK_KERNELS_DELTA_BLOCK_H_
#define UNSTICK_KERNELS_DELTA_BLOCK_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "kernels/delta/flips.h"

namespace unstick::delta {

inline constexpr size_t kBlockBytes = 2 * kBlockWords;

// A block's place in its piece.
struct Block {
  uint64_t offset = 0;  // In bytes, like the size.
  size_t size = 0;
  std::optional<Redraw> redraw = {};

  Words words() const { return {offset / 2, size / 2}; }
};

// The pointers address the block. With a null `base`, it is written out whole.
std::string EncodeBlock(const Block& block, const std::byte* base,
                        const std::byte* next);

// The length of the block's code at the front of `code`, unless it is cut off.
std::optional<size_t> CodeLength(std::span<const std::byte> code);

// `code` has that length. False if it is not a code for this block.
bool ApplyBlock(const Block& block, std::span<const std::byte> code,
                std::byte* data);

}  // namespace unstick::delta

#endif  // UNSTICK_KERNELS_DELTA_BLOCK_H_
