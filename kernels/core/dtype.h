// Element types: their sizes, names and NaNs.
#ifndef UNSTICK_KERNELS_CORE_DTYPE_H_
#define UNSTICK_KERNELS_CORE_DTYPE_H_

#include <cstdint>
#include <optional>
#include <string_view>

#include "kernels/core/portable.h"

namespace unstick {

// The numbers are those of unstick.v1.Dtype.
enum class Dtype : uint8_t {
  kFloat32 = 1,
  kBfloat16 = 2,
  kFloat16 = 3,
  kFloat64 = 4,
  kBool = 5,
  kInt8 = 6,
  kUint8 = 7,
  kInt16 = 8,
  kUint16 = 9,
  kInt32 = 10,
  kUint32 = 11,
  kInt64 = 12,
  kUint64 = 13,
  kComplex64 = 14,
  kFloat8E4m3fn = 15,
  kFloat8E5m2 = 16,
  kFloat8E4m3fnuz = 17,
  kFloat8E5m2fnuz = 18,
  kFloat8E8m0fnu = 19,
  kFloat4E2m1fnX2 = 20,
};

std::optional<Dtype> DtypeFromNumber(int number);

// PyTorch's name, such as "bfloat16".
std::string_view DtypeName(Dtype dtype);

// The name in safetensors headers, such as "BF16".
std::string_view SafetensorsName(Dtype dtype);
std::optional<Dtype> DtypeFromSafetensorsName(std::string_view name);

// The unsigned integer of 1, 2, 4 or 8 bytes: plain bits, with no NaN.
Dtype BitsOfSize(uint64_t size);

UNSTICK_HD constexpr uint64_t SizeOf(Dtype dtype) {
  switch (dtype) {
    case Dtype::kFloat64:
    case Dtype::kInt64:
    case Dtype::kUint64:
    case Dtype::kComplex64:
      return 8;
    case Dtype::kFloat32:
    case Dtype::kInt32:
    case Dtype::kUint32:
      return 4;
    case Dtype::kBfloat16:
    case Dtype::kFloat16:
    case Dtype::kInt16:
    case Dtype::kUint16:
      return 2;
    default:
      return 1;
  }
}

UNSTICK_HD constexpr bool IsNan(Dtype dtype, uint64_t bits) {
  switch (dtype) {
    case Dtype::kFloat64:
      return (bits & 0x7FFFFFFFFFFFFFFF) > 0x7FF0000000000000;
    case Dtype::kFloat32:
    case Dtype::kComplex64:
      return (bits & 0x7FFFFFFF) > 0x7F800000 ||
             ((bits >> 32) & 0x7FFFFFFF) > 0x7F800000;
    case Dtype::kBfloat16:
      return (bits & 0x7FFF) > 0x7F80;
    case Dtype::kFloat16:
      return (bits & 0x7FFF) > 0x7C00;
    case Dtype::kFloat8E4m3fn:
      return (bits & 0x7F) == 0x7F;
    case Dtype::kFloat8E5m2:
      return (bits & 0x7F) > 0x7C;
    case Dtype::kFloat8E4m3fnuz:
    case Dtype::kFloat8E5m2fnuz:
      return bits == 0x80;
    case Dtype::kFloat8E8m0fnu:
      return bits == 0xFF;
    default:
      return false;
  }
}

}  // namespace unstick

#endif  // UNSTICK_KERNELS_CORE_DTYPE_H_
