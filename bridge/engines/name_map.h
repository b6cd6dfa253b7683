// From the names of a run's checkpoint to an engine's.
#ifndef UNSTICK_BRIDGE_ENGINES_NAME_MAP_H_
#define UNSTICK_BRIDGE_ENGINES_NAME_MAP_H_

#include <map>
#include <optional>
#include <set>
#include <string>

#include "base/status.h"
#include "model/saved_model.h"
#include "unstick/v1/engines.pb.h"

namespace unstick {

struct NameMap {
  // Only the names and aliases that change. Nothing means that one is skipped.
  std::map<std::string, std::optional<std::string>> changes = {};
  // What each skipped one would have been called.
  std::map<std::string, std::string> skipped = {};

  std::optional<std::string> Sent(const std::string& name) const {
    const auto change = changes.find(name);
    return change == changes.end() ? name : change->second;
  }
};

absl::Status CheckNameRules(const v1::EngineSpec& spec);

// Fails if two tensors would share a name, or if all are skipped.
absl::StatusOr<NameMap> MapNames(const v1::EngineSpec& spec,
                                 const SavedModel& model);

// Removes the engine's parameters that a skip rule names.
void EraseSkipped(const v1::EngineSpec& spec,
                  std::set<std::string>& parameters);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_NAME_MAP_H_
