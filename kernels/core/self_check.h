// No test machine has every processor and GPU, so each program compares the
// kernel that it will use with the reference.
#ifndef UNSTICK_KERNELS_CORE_SELF_CHECK_H_
#define UNSTICK_KERNELS_CORE_SELF_CHECK_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "kernels/core/pass.h"

namespace unstick {

// Enough for each loop of the CPU's kernels, and of the GPU's.
inline constexpr uint64_t kCpuSelfCheckCount = 3 * kDigestBlock;
inline constexpr uint64_t kGpuSelfCheckCount = 130 * kDigestBlock;

constexpr uint64_t SelfCheckBytes(uint64_t count) { return 16 * (count + 8); }

// It is given a job, and returns nothing if it fails.
using SamplePass = std::function<std::optional<Tally>(const PassJob&, Draw)>;

// `host` and `device` address the same SelfCheckBytes, aligned to 16. The jobs
// point into `device`.
bool AgreesWithReference(std::byte* host, std::byte* device, uint64_t count,
                         const SamplePass& pass);

}  // namespace unstick

#endif  // UNSTICK_KERNELS_CORE_SELF_CHECK_H_
