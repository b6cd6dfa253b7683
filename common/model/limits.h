// Limits on what clients send. They lie far above real use, and keep all size
// arithmetic within 64 bits.
#ifndef UNSTICK_MODEL_LIMITS_H_
#define UNSTICK_MODEL_LIMITS_H_

#include <cstddef>
#include <cstdint>

namespace unstick {

inline constexpr size_t kMaxNameBytes = 1024;
inline constexpr size_t kMaxDimensions = 32;
inline constexpr uint64_t kMaxTensorElements = uint64_t{1} << 48;
inline constexpr uint64_t kMaxModelBytes = uint64_t{1} << 56;
inline constexpr size_t kMaxShardsPerRank = 1'000'000;
inline constexpr uint32_t kMaxWorldSize = 65'536;
inline constexpr uint64_t kMaxModelFileBytes = uint64_t{128} << 20;
inline constexpr int kMaxMessageBytes = 512 << 20;

}  // namespace unstick

#endif  // UNSTICK_MODEL_LIMITS_H_
