// Limits on the time and memory that a small request can ask for. Like those of
// limits.h they lie far above real use. docs/limits.md lists them all.
#ifndef UNSTICK_MODEL_WORK_LIMITS_H_
#define UNSTICK_MODEL_WORK_LIMITS_H_

#include <cstdint>
#include <span>

#include "base/status.h"
#include "model/routes.h"

namespace unstick {

// Of one rank's layout.
inline constexpr uint64_t kMaxStripsPerRank = 2'000'000;
inline constexpr uint64_t kMaxTiedNames = 100'000;

// Of a run. The names are those of its tensors and their aliases.
inline constexpr uint64_t kMaxNames = 1'000'000;
inline constexpr uint64_t kMaxBytesOfNames = uint64_t{128} << 20;
inline constexpr uint64_t kMaxKeepPatterns = 100'000;
inline constexpr uint64_t kMaxPatternMatches = 500'000'000;
inline constexpr uint64_t kMaxModelFiles = 4096;
inline constexpr uint64_t kMaxFileNameBytes = 255;
inline constexpr uint64_t kMaxLayoutRows = 16'000'000;

// Of one tensor's distinct shards.
inline constexpr uint64_t kMaxBoxes = 250'000;
inline constexpr uint64_t kMaxComparisonsPerBox = 512;

// Of one load. Any model may be asked for kFreeLoadBytes.
inline constexpr uint64_t kMaxModelsPerLoad = 16;
inline constexpr uint64_t kFreeLoadBytes = uint64_t{1} << 30;
inline constexpr uint64_t kMaxSliceShardPairs = 100'000'000;
inline constexpr uint64_t kMaxPiecesPerLoad = 8'000'000;

// Of one schedule.
inline constexpr uint64_t kMaxCutsPerSchedule = 200'000'000;
inline constexpr uint64_t kMaxCellsPerSchedule = 16'000'000;

// "`count` `what` are above the limit of `most`", if they are.
inline absl::Status CheckCount(uint64_t count, std::string_view what,
                               uint64_t most) {
  if (count <= most) return absl::OkStatus();
  return Invalid("{} {} are above the limit of {}", count, what, most);
}

// The names are valid and distinct, and the whole is within the limits.
absl::Status CheckTensors(std::span<const Tensor> tensors);

// Whether Route can plan this load within the limits. It stores no moves.
absl::Status CheckRoutable(const Manifest& manifest,
                           std::span<const Holding* const> holdings,
                           std::span<const Want> wants);

}  // namespace unstick

#endif  // UNSTICK_MODEL_WORK_LIMITS_H_
