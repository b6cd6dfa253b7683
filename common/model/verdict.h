// Decides from the ranks' tallies whether a step's weights may be served.
#ifndef UNSTICK_MODEL_VERDICT_H_
#define UNSTICK_MODEL_VERDICT_H_

#include <cstdint>
#include <span>
#include <vector>

#include "base/status.h"
#include "kernels/core/pass.h"
#include "model/shard_plan.h"

namespace unstick {

struct Accepted {
  std::vector<Digest> tensor_digests;  // In the manifest's order.
  std::vector<Tally> tensor_tallies;   // Likewise. Replicas count once.
  Digest model_digest;
  uint64_t rounded = 0;  // Elements.
  Tally total;           // Replicas count once.
};

// `tallies` has one for each shard of each rank. Refuses values that are not
// finite or that overflow fp16, and replicas that disagree.
absl::StatusOr<Accepted> Judge(const ShardPlan& plan,
                               std::span<const std::vector<Tally>> tallies);

// Whether this is Judge's refusal of replicas that disagree. The mark does not
// outlive WithContext, or a trip over the wire.
bool IsDisagreement(const absl::Status& status);

}  // namespace unstick

#endif  // UNSTICK_MODEL_VERDICT_H_
