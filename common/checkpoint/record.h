// The record of how saved masters were served. docs/formats.md describes it.
#ifndef UNSTICK_CHECKPOINT_RECORD_H_
#define UNSTICK_CHECKPOINT_RECORD_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "model/definition.h"
#include "model/layout.h"

namespace unstick {

struct RoundingRecord {
  struct Sample {
    std::string tensor;
    FlatRange range;
    std::string digest;
  };

  Rounding rounding;
  uint64_t step = 0;
  Patterns keep = {};
  std::vector<Tie> ties = {};
  CheckpointLayout layout = {};
  std::vector<Sample> samples = {};
  Exponents exponents = {};
};

bool HasRecord(const std::filesystem::path& folder);

// Nothing, if the folder has none.
absl::StatusOr<std::optional<RoundingRecord>> ReadRecord(
    const std::filesystem::path& folder);

}  // namespace unstick

#endif  // UNSTICK_CHECKPOINT_RECORD_H_
