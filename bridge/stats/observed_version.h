// What the passes saw of one committed version.
#ifndef UNSTICK_BRIDGE_STATS_OBSERVED_VERSION_H_
#define UNSTICK_BRIDGE_STATS_OBSERVED_VERSION_H_

#include <memory>
#include <string>
#include <vector>

#include "kernels/core/pass.h"
#include "model/shard_plan.h"
#include "unstick/v1/model.pb.h"

namespace unstick {

struct ObservedVersion {
  struct Rank {
    std::shared_ptr<const Layout> layout;
    std::string sample;  // fp32 masters, shard by shard, without replicas.
  };

  v1::Version version;
  bool afresh = false;
  std::shared_ptr<const ShardPlan> plan;
  std::vector<Tally> tallies;  // For each tensor.
  std::vector<Rank> ranks;
};

// Only a new launch, or a step that has gone back, is taken for what may be
// another training. The arguments are of the version before.
inline bool MayBeAnotherTraining(const v1::Version& version, uint64_t epoch,
                                 uint64_t step) {
  return version.epoch() != epoch || version.step() < step;
}

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_OBSERVED_VERSION_H_
