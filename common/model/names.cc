#include "model/names.h"

#include <fnmatch.h>

#include <algorithm>
#include <iterator>

#include "base/text.h"
#include "model/limits.h"

namespace unstick {

bool MatchesGlob(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

absl::Status CheckName(std::string_view kind, std::string_view name) {
  if (name.empty() || name.size() > kMaxNameBytes || !IsPrintable(name)) {
    return Invalid(
        "{} {} must be 1 to {} bytes of UTF-8, with no control characters",
        kind, Quoted(name), kMaxNameBytes);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> RunName(std::string_view name) {
  if (name.empty()) name = kDefaultRun;
  RETURN_IF_ERROR(CheckName("run name", name));
  return std::string(name);
}

bool IsModelFolder(std::string_view name) {
  return IsPrintable(name) && !name.starts_with('.') &&
         name.find('/') == std::string_view::npos &&
         (name == "additional_chat_templates" || name.ends_with("_tokenizer"));
}

bool IsModelFile(std::string_view name) {
  constexpr std::string_view kEndings[] = {".json",     ".txt",   ".model",
                                           ".spm",      ".jinja", ".py",
                                           ".tiktoken", ".codes"};
  if (const size_t slash = name.find('/'); slash != std::string_view::npos) {
    if (!IsModelFolder(name.substr(0, slash))) return false;
    name.remove_prefix(slash + 1);
  }
  return IsPrintable(name) && name.find('/') == std::string_view::npos &&
         !name.starts_with('.') && !name.ends_with(".index.json") &&
         name != kOutputRecordFile && name != kRoundingRecordFile &&
         std::any_of(std::begin(kEndings), std::end(kEndings),
                     [&](auto ending) { return name.ends_with(ending); });
}

absl::Status CheckRank(uint32_t rank, uint32_t world_size) {
  if (world_size < 1 || world_size > kMaxWorldSize) {
    return Invalid("world_size must be from 1 to {}, not {}", kMaxWorldSize,
                   world_size);
  }
  if (rank >= world_size) {
    return Invalid("rank {} is not below the world size {}", rank, world_size);
  }
  return absl::OkStatus();
}

}  // namespace unstick
