#include "checkpoint/widen.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/text.h"
#include "kernels/core/fp8.h"

namespace unstick {

bool IsWidenable(Dtype dtype) {
  return dtype == Dtype::kBfloat16 || dtype == Dtype::kFloat16 ||
         dtype == Dtype::kFloat8E4m3fn;
}

void Widen(Dtype dtype, const std::byte* bits, std::span<float> to) {
  const auto each = [&]<typename Bits>(Bits /*type*/, const auto& value_of) {
    for (size_t i = 0; i < to.size(); ++i) {
      to[i] = value_of(LoadUnaligned<Bits>(bits + sizeof(Bits) * i));
    }
  };
  if (dtype == Dtype::kFloat32) {
    each(0.0F, [](float value) { return value; });
  } else if (dtype == Dtype::kBfloat16) {
    each(uint16_t{},
         [](uint32_t top) { return std::bit_cast<float>(top << 16); });
  } else if (dtype == Dtype::kFloat16) {
    each(uint16_t{}, Fp16ToFloat);
  } else if (dtype == Dtype::kFloat8E4m3fn) {
    each(uint8_t{}, [](uint8_t code) { return Fp8ToFloat(code); });
  } else {
    each(uint8_t{}, [](int code) { return std::ldexp(1.0F, code - 127); });
  }
}

absl::Status CheckScale(const Shard& weight, const Shard& scale,
                        ScaleBlock block) {
  Shape expected = weight.shape;
  if (expected.size() >= 2) {
    expected.back() = CeilDiv(expected.back(), block.columns);
    expected.rbegin()[1] = CeilDiv(expected.rbegin()[1], block.rows);
  }
  const bool is_number =
      IsWidenable(scale.dtype) || scale.dtype == Dtype::kFloat32 ||
      scale.dtype == Dtype::kFloat8E8m0fnu || scale.dtype == Dtype::kUint8;
  if (is_number && expected.size() >= 2 && scale.shape == expected) {
    return absl::OkStatus();
  }
  return Invalid(
      "tensor {} is {}, which is not one scale for each block of {} by {} of "
      "{}: see weight_block_size in config.json",
      Quoted(scale.name), FormatType(scale.dtype, scale.shape), block.rows,
      block.columns, FormatShape(weight.shape));
}

void ApplyScales(const Shape& shape, ScaleBlock block,
                 std::span<const float> scales, uint64_t first,
                 std::span<float> weights) {
  const uint64_t columns = shape.back();
  const uint64_t rows = shape.rbegin()[1];
  while (!weights.empty()) {
    const uint64_t row = first / columns;
    const uint64_t column = first % columns;
    const uint64_t row_of_scales =
        row / rows * CeilDiv(rows, block.rows) + row % rows / block.rows;
    const float scale = scales[row_of_scales * CeilDiv(columns, block.columns) +
                               column / block.columns];
    const uint64_t count = std::min({weights.size(), columns - column,
                                     block.columns - column % block.columns});
    for (float& weight : weights.first(count)) weight *= scale;
    weights = weights.subspan(count);
    first += count;
  }
}

}  // namespace unstick
