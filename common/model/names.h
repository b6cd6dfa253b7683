// The rules for names of tensors, runs and files.
#ifndef UNSTICK_MODEL_NAMES_H_
#define UNSTICK_MODEL_NAMES_H_

#include <string>
#include <string_view>

#include "base/status.h"

namespace unstick {

inline constexpr std::string_view kDefaultRun = "default";

// Beside served weights, and beside saved masters.
inline constexpr char kOutputRecordFile[] = "unstick.json";
inline constexpr char kRoundingRecordFile[] = "unstick-rounding.json";

// A shell pattern, in which * also matches dots.
bool MatchesGlob(const std::string& pattern, const std::string& name);

// Not empty, not too long, UTF-8, and free of control characters.
absl::Status CheckName(std::string_view kind, std::string_view name);

// The checked name, or the default for an empty one.
absl::StatusOr<std::string> RunName(std::string_view name);

// Whether a file of a Hugging Face folder travels with the weights: its
// config, tokenizer, chat template or model code.
bool IsModelFile(std::string_view name);
// Whether transformers reads such files from a subfolder of this name.
bool IsModelFolder(std::string_view name);

absl::Status CheckRank(uint32_t rank, uint32_t world_size);

}  // namespace unstick

#endif  // UNSTICK_MODEL_NAMES_H_
