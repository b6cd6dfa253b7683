// How a checkpoint is to be rounded, from the flags and from what it says
// itself.
#ifndef UNSTICK_CHECKPOINT_TERMS_H_
#define UNSTICK_CHECKPOINT_TERMS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/reader.h"
#include "model/definition.h"

namespace unstick {

struct Asked {
  Settings settings;
  std::optional<uint64_t> step;
  bool all_are_masters = false;  // Even beside weights of 16 or 8 bits.
  Patterns inherited_keep =
      {};  // The run's, which apply if `settings` has none.
};

struct Terms {
  Settings settings;
  uint64_t step = 0;
  std::vector<std::string> warnings = {};
};

// Whether only its weights of 16 or 8 bits could be masters.
bool IsNarrow(const Checkpoint& checkpoint);

// Widens such weights, if they are to be served in another format than their
// own.
absl::Status WidenFor(std::optional<Format> format, Checkpoint& checkpoint);

Terms TermsFor(const Checkpoint& checkpoint, const Asked& asked);

}  // namespace unstick

#endif  // UNSTICK_CHECKPOINT_TERMS_H_
