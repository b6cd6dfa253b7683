#include "model/ties.h"

#include <iterator>
#include <utility>

#include "kernels/core/rounding.h"

namespace unstick {

void Ties::Add(const Tie& tie) {
  auto merged = std::make_shared<std::set<std::string>>();
  for (const std::string& given : tie) {
    const std::string name = WithoutWrappers(given);
    auto& entry = group_of_[name];
    if (entry == nullptr) {
      entry = std::make_shared<std::set<std::string>>(std::set{name});
    }
    auto smaller = entry;
    if (smaller == merged) continue;
    if (smaller->size() > merged->size()) std::swap(smaller, merged);
    for (const std::string& member : *smaller) {
      merged->insert(member);
      group_of_[member] = merged;
    }
  }
}

std::string Ties::Canonical(const std::string& name) const {
  std::string plain = WithoutWrappers(name);
  const auto found = group_of_.find(plain);
  return found == group_of_.end() ? plain : *found->second->rbegin();
}

std::vector<std::string> Ties::Aliases(const std::string& canonical) const {
  const auto found = group_of_.find(canonical);
  if (found == group_of_.end()) return {};
  return {found->second->begin(), std::prev(found->second->end())};
}

}  // namespace unstick
