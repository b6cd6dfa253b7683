#include "kernels/core/dtype.h"

#include <iterator>

namespace unstick {
namespace {

struct Names {
  std::string_view torch;
  std::string_view safetensors;
};

// In the order of Dtype, from 1.
constexpr Names kNames[] = {
    {"float32", "F32"},
    {"bfloat16", "BF16"},
    {"float16", "F16"},
    {"float64", "F64"},
    {"bool", "BOOL"},
    {"int8", "I8"},
    {"uint8", "U8"},
    {"int16", "I16"},
    {"uint16", "U16"},
    {"int32", "I32"},
    {"uint32", "U32"},
    {"int64", "I64"},
    {"uint64", "U64"},
    {"complex64", "C64"},
    {"float8_e4m3fn", "F8_E4M3"},
    {"float8_e5m2", "F8_E5M2"},
    {"float8_e4m3fnuz", "F8_E4M3FNUZ"},
    {"float8_e5m2fnuz", "F8_E5M2FNUZ"},
    {"float8_e8m0fnu", "F8_E8M0"},
    {"float4_e2m1fn_x2", "F4"},
};
constexpr int kCount = std::size(kNames);

}  // namespace

std::optional<Dtype> DtypeFromNumber(int number) {
  if (number < 1 || number > kCount) return std::nullopt;
  return static_cast<Dtype>(number);
}

std::string_view DtypeName(Dtype dtype) {
  return kNames[static_cast<int>(dtype) - 1].torch;
}

std::string_view SafetensorsName(Dtype dtype) {
  return kNames[static_cast<int>(dtype) - 1].safetensors;
}

std::optional<Dtype> DtypeFromSafetensorsName(std::string_view name) {
  for (int i = 0; i < kCount; ++i) {
    if (kNames[i].safetensors == name) return DtypeFromNumber(i + 1);
  }
  return std::nullopt;
}

Dtype BitsOfSize(uint64_t size) {
  if (size == 8) return Dtype::kUint64;
  if (size == 4) return Dtype::kUint32;
  return size == 2 ? Dtype::kUint16 : Dtype::kUint8;
}

}  // namespace unstick
