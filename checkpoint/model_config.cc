#include "checkpoint/model_config.h"

#include <absl/strings/str_replace.h>

#include <algorithm>
#include <string_view>
#include <vector>

#include "base/text.h"
#include "checkpoint/json.h"

namespace unstick {
namespace {

// Edits the text: configs hold Infinity and NaN, which JSON parsers refuse.
void ReplaceDtype(Dtype from, Dtype to, std::string& config) {
  const std::string old = '"' + std::string(DtypeName(from)) + '"';
  for (const std::string_view key : {"\"dtype\"", "\"torch_dtype\""}) {
    for (size_t at = config.find(key); at != std::string::npos;
         at = config.find(key, at)) {
      at += key.size();
      const size_t colon = config.find_first_not_of(" \t\r\n", at);
      if (colon == std::string::npos || config[colon] != ':') continue;
      const size_t value = config.find_first_not_of(" \t\r\n", colon + 1);
      if (value != std::string::npos &&
          config.compare(value, old.size(), old) == 0) {
        config.replace(value + 1, old.size() - 2, DtypeName(to));
      }
    }
  }
}

// Python writes Infinity and NaN, and reads them.
std::string AsJson(const std::string& config) {
  return absl::StrReplaceAll(config, {{"Infinity", "0"}, {"NaN", "0"}});
}

absl::Status CheckIsObject(const ModelFiles& files, const char* name) {
  const auto file = files.find(name);
  if (file == files.end()) return absl::OkStatus();
  const std::string text = AsJson(file->second);
  if (ParseJson(text).is_object()) return absl::OkStatus();
  try {
    const bool is_object = nlohmann::json::parse(text).is_object();
    return is_object
               ? Invalid("{} has more than {} levels", name, kMaxJsonDepth)
               : Invalid("{} is not a JSON object", name);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view what = error.what();
    return Invalid("{} is not JSON in UTF-8:{}", name,
                   Printable(what.substr(what.find(']') + 1, 200)));
  }
}

}  // namespace

absl::Status CheckConfig(const ModelFiles& files) {
  RETURN_IF_ERROR(CheckIsObject(files, kConfigFile));
  return CheckIsObject(files, kAdapterConfigFile);
}

HeadTie HeadTieOf(const ModelFiles& files) {
  const auto file = files.find(kConfigFile);
  if (file == files.end() || IsAdapter(files)) return HeadTie::kNo;
  const auto config = ParseJson(AsJson(file->second));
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

std::string ConfigAsServed(std::string config, const Manifest& manifest) {
  const std::vector<Tensor>& tensors = manifest.tensors();
  const auto rounded = std::ranges::find_if(tensors, &Tensor::rounded);
  if (rounded == tensors.end()) return config;
  const Dtype served = rounded->served_dtype();
  ReplaceDtype(Dtype::kFloat32, served, config);
  // Masters often come with the config of the 16-bit model that they began as.
  // It stays if more of the weights still have its type.
  const auto weights_in = [&](Dtype dtype) {
    uint64_t count = 0;
    for (const Tensor& tensor : tensors) {
      if (tensor.served_dtype() == dtype) count += ElementCount(tensor.shape);
    }
    return count;
  };
  for (const Dtype other : {Dtype::kBfloat16, Dtype::kFloat16}) {
    if (weights_in(other) < weights_in(served)) {
      ReplaceDtype(other, served, config);
    }
  }
  return config;
}

}  // namespace unstick
