#include "checkpoint/model_config.h"

#include <absl/strings/str_replace.h>

#include <nlohmann/json.hpp>
#include <string_view>

namespace unstick {

HeadTie HeadTieOf(const ModelFiles& files) {
  const auto file = files.find(kConfigFile);
  if (file == files.end()) return HeadTie::kNo;
  const auto config = nlohmann::json::parse(
      absl::StrReplaceAll(file->second, {{"Infinity", "0"}, {"NaN", "0"}}),
      nullptr, false);
  const auto tied = config.find("tie_word_embeddings");
  // Transformers 4 leaves the key out when it has its default, true.
  if (!config.is_object() || (tied != config.end() && *tied != true)) {
    return HeadTie::kNo;
  }
  for (const auto& entry : config.value("architectures", nlohmann::json())) {
    const std::string name = entry.is_string() ? entry.get<std::string>() : "";
    if (name.ends_with("ForCausalLM") || name.ends_with("LMHeadModel")) {
      return HeadTie::kLmHead;
    }
  }
  return HeadTie::kIfEqual;
}

// Edits the text: configs hold Infinity and NaN, which JSON parsers refuse.
std::string ConfigAsBfloat16(const std::string& config) {
  constexpr std::string_view kOld = "\"float32\"";
  std::string result = config;
  for (const std::string_view key : {"\"dtype\"", "\"torch_dtype\""}) {
    for (size_t at = result.find(key); at != std::string::npos;
         at = result.find(key, at)) {
      at += key.size();
      const size_t colon = result.find_first_not_of(" \t\r\n", at);
      if (colon == std::string::npos || result[colon] != ':') continue;
      const size_t value = result.find_first_not_of(" \t\r\n", colon + 1);
      if (value != std::string::npos &&
          result.compare(value, kOld.size(), kOld) == 0) {
        result.replace(value, kOld.size(), "\"bfloat16\"");
      }
    }
  }
  return result;
}

}  // namespace unstick
