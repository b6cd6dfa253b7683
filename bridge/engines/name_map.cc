#include "bridge/engines/name_map.h"

#include <re2/re2.h>

#include <algorithm>
#include <deque>
#include <vector>

#include "base/text.h"

namespace unstick {
namespace {

class Rules {
 public:
  explicit Rules(const v1::EngineSpec& spec) : spec_(spec) {
    for (const auto& rule : spec.rename()) {
      renames_.emplace_back(rule.pattern(), RE2::Quiet);
    }
    for (const auto& skip : spec.skip()) skips_.emplace_back(skip, RE2::Quiet);
  }

  absl::Status Check() const {
    for (const auto* patterns : {&renames_, &skips_}) {
      for (const RE2& pattern : *patterns) {
        if (pattern.ok() && !pattern.pattern().empty()) continue;
        return Invalid("{} is not a regular expression: {}",
                       Quoted(pattern.pattern()),
                       pattern.ok() ? "it is empty" : pattern.error());
      }
    }
    for (int i = 0; i < spec_.rename_size(); ++i) {
      const std::string& replacement = spec_.rename(i).replacement();
      std::string why;
      if (renames_[i].CheckRewriteString(replacement, &why)) continue;
      return Invalid("{} cannot replace {}: {}", Quoted(replacement),
                     Quoted(renames_[i].pattern()), why);
    }
    return absl::OkStatus();
  }

  bool Skips(const std::string& name) const {
    return std::ranges::any_of(
        skips_, [&](const RE2& skip) { return RE2::PartialMatch(name, skip); });
  }

  std::string Rename(std::string name) const {
    for (int i = 0; i < spec_.rename_size(); ++i) {
      RE2::Replace(&name, renames_[i], spec_.rename(i).replacement());
    }
    return name;
  }

 private:
  const v1::EngineSpec& spec_;
  std::deque<RE2> renames_;
  std::deque<RE2> skips_;
};

}  // namespace

absl::Status CheckNameRules(const v1::EngineSpec& spec) {
  return Rules(spec).Check();
}

absl::StatusOr<NameMap> MapNames(const v1::EngineSpec& spec,
                                 const SavedModel& model) {
  const Rules rules(spec);
  RETURN_IF_ERROR(rules.Check());
  NameMap map;
  std::map<std::string, const SavedTensor*> owners;
  for (const SavedTensor& tensor : model.tensors()) {
    // A rule for one name of a tie leaves the others.
    const bool by_run_name =
        tensor.aliases.empty() &&
        std::ranges::all_of(tensor.parts, [&](const SavedTensor::Part& part) {
          return rules.Skips(part.tensor);
        });
    std::vector<std::string> names = tensor.aliases;
    names.push_back(tensor.name);
    for (const std::string& name : names) {
      const std::string mapped = rules.Rename(name);
      if (by_run_name || rules.Skips(name)) {
        map.changes[name] = std::nullopt;
        map.skipped[name] = mapped;
        continue;
      }
      if (mapped != name) map.changes[name] = mapped;
      const SavedTensor* owner =
          owners.try_emplace(mapped, &tensor).first->second;
      if (owner == &tensor) continue;
      return Refused("the rules give both {} and {} the name {}",
                     Quoted(owner->name), Quoted(name), Quoted(mapped));
    }
  }
  if (owners.empty()) return Refused("the rules skip every tensor");
  return map;
}

void EraseSkipped(const v1::EngineSpec& spec,
                  std::set<std::string>& parameters) {
  const Rules rules(spec);
  std::erase_if(parameters,
                [&](const std::string& name) { return rules.Skips(name); });
}

}  // namespace unstick
