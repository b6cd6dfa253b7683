// Turns what the ranks declare into a run's definition, and checks it. The
// sidecar and `unstick round` both come through here, so they cannot disagree.
#ifndef UNSTICK_MODEL_SHARD_PLAN_H_
#define UNSTICK_MODEL_SHARD_PLAN_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "model/definition.h"
#include "model/layout.h"

namespace unstick {

struct Declaration {
  const Settings* settings;
  const Layout* layout;  // Has passed CheckLayout.
};

struct ShardId {
  uint32_t rank = 0;
  uint32_t shard = 0;

  bool operator==(const ShardId&) const = default;
};

struct PlacedShard {
  size_t tensor = 0;  // Position in the manifest.
  ShardId original;   // Itself, unless it is a replica of that one.
};

struct ShardPlan {
  std::shared_ptr<const Definition> definition;
  std::vector<std::vector<PlacedShard>> ranks;
  std::vector<std::string> warnings;
  std::vector<Digest> scale_digests = {};  // As DigestsOfScales gives them.
};

absl::Status CheckSettings(const Settings& settings);

// Whether a publisher with these settings must give Layout::exponents.
bool NeedsExponents(const Settings& settings);

// `run` is the definition to inherit and to match, or null. If nothing is new,
// the plan shares it.
absl::StatusOr<ShardPlan> PlanShards(std::span<const Declaration> ranks,
                                     std::shared_ptr<const Definition> run);

}  // namespace unstick

#endif  // UNSTICK_MODEL_SHARD_PLAN_H_
