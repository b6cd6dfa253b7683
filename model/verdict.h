// Decides from the ranks' tallies whether a step's weights may be served.
#ifndef UNSTICK_MODEL_VERDICT_H_
#define UNSTICK_MODEL_VERDICT_H_

#include <cstdint>
#include <span>
#include <vector>

#include "base/status.h"
#include "kernels/core/pass.h"
#include "model/plan.h"

namespace unstick {

struct Accepted {
  std::vector<Digest> tensor_digests;  // In the manifest's order.
  Digest model_digest;
  uint64_t rounded = 0;  // Elements.
  Tally total;           // Replicas count once.
};

// `tallies` has one for each shard of each rank. Refuses values that are not
// finite, and replicas that disagree.
absl::StatusOr<Accepted> Judge(const Plan& plan,
                               std::span<const std::vector<Tally>> tallies);

}  // namespace unstick

#endif  // UNSTICK_MODEL_VERDICT_H_
