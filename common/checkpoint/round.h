// Rounds a checkpoint with no sidecar, to the bits that one would serve.
#ifndef UNSTICK_CHECKPOINT_ROUND_H_
#define UNSTICK_CHECKPOINT_ROUND_H_

#include <cstdint>
#include <functional>

#include "checkpoint/reader.h"
#include "checkpoint/writer.h"
#include "model/shard_plan.h"
#include "model/verdict.h"

namespace unstick {

struct RoundedCheckpoint {
  ShardPlan plan;
  Accepted accepted;
};

// `progress` is told of each further stretch of the input, in bytes.
absl::StatusOr<RoundedCheckpoint> RoundCheckpoint(
    const Checkpoint& checkpoint, const Settings& settings, uint64_t step,
    const Destination& destination,
    const std::function<void(uint64_t)>& progress);

}  // namespace unstick

#endif  // UNSTICK_CHECKPOINT_ROUND_H_
