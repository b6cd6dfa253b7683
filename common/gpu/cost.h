// What Unstick takes of one GPU's memory.
#ifndef UNSTICK_GPU_COST_H_
#define UNSTICK_GPU_COST_H_

#include <cstdint>

#include "base/status.h"

namespace unstick::gpu {

// Processes take turns on a GPU, and each turn costs. So a publisher's ring
// there is one large chunk, and buckets are large too.
inline constexpr uint64_t kDefaultChunkBytes = uint64_t{512} << 20;
inline constexpr uint64_t kDefaultBucketBytes = uint64_t{64} << 20;

// Allowances, not measurements.
inline constexpr uint64_t kContextBytes = uint64_t{400} << 20;
inline constexpr uint64_t kNcclBytes = uint64_t{96} << 20;
// A link's context, NCCL's buffers, and the slots from which it sends.
inline constexpr uint64_t kLinkBytes =
    kContextBytes + kNcclBytes + 2 * kDefaultBucketBytes;

// The current version and the next. A third lasts while an engine lags.
inline constexpr uint64_t kUsualCopies = 2;

constexpr uint64_t DefaultBudget(uint64_t memory) { return memory / 5 * 4; }

// What a sidecar that is running has yet to take for a publisher.
struct Demand {
  uint64_t versions = 0;
  uint64_t ring = 0;
};

// If it does not fit, this names the settings with which it does.
absl::Status CheckFits(const Demand& demand, uint64_t free);

}  // namespace unstick::gpu

#endif  // UNSTICK_GPU_COST_H_
