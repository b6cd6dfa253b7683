// Groups of names that mean one tensor.
#ifndef UNSTICK_MODEL_TIES_H_
#define UNSTICK_MODEL_TIES_H_

#include <absl/container/flat_hash_map.h>

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "model/layout.h"

namespace unstick {

class Ties {
 public:
  // Ties that share a name merge. Wrapper parts are ignored.
  void Add(const Tie& tie);

  // The name without wrappers; of tied names, the last by bytes.
  std::string Canonical(const std::string& name) const;

  // The other names of a canonical name, sorted.
  std::vector<std::string> Aliases(const std::string& canonical) const;

 private:
  absl::flat_hash_map<std::string, std::shared_ptr<std::set<std::string>>>
      group_of_;
};

}  // namespace unstick

#endif  // UNSTICK_MODEL_TIES_H_
