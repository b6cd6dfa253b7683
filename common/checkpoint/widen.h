// Weights of 16 or 8 bits as the fp32 values that they stand for.
#ifndef UNSTICK_CHECKPOINT_WIDEN_H_
#define UNSTICK_CHECKPOINT_WIDEN_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/status.h"
#include "model/layout.h"

namespace unstick {

// Whether Widen takes it. Scales may also be e8m0, or its bits in a uint8.
bool IsWidenable(Dtype dtype);

// `bits` has as many values as `to`. It is exact.
void Widen(Dtype dtype, const std::byte* bits, std::span<float> to);

// How many rows and columns of a weight each entry of its scale stands for.
struct ScaleBlock {
  uint64_t rows = 128;
  uint64_t columns = 128;
};

// Refuses a scale that has not one entry for each block.
absl::Status CheckScale(const Shard& weight, const Shard& scale,
                        ScaleBlock block);

// Multiplies the weights from index `first` on by their blocks' scales.
void ApplyScales(const Shape& shape, ScaleBlock block,
                 std::span<const float> scales, uint64_t first,
                 std::span<float> weights);

}  // namespace unstick

#endif  // UNSTICK_CHECKPOINT_WIDEN_H_
