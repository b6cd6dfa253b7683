#include "checkpoint/model_config.h"

#include <absl/strings/str_replace.h>

#include <algorithm>
#include <set>
#include <string_view>
#include <vector>

#include "base/text.h"
#include "checkpoint/json.h"
#include "model/fp8.h"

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

// Python writes Infinity and NaN, and reads them. These numbers stand in.
constexpr char kForInfinity[] = "7316000000000001";
constexpr char kForNan[] = "7316000000000002";
constexpr char kQuantizationKey[] = "quantization_config";

std::string AsJson(const std::string& config) {
  return absl::StrReplaceAll(config,
                             {{"Infinity", kForInfinity}, {"NaN", kForNan}});
}

// The modules whose matrices are not in fp8. Engines take all others to be.
std::vector<std::string> ModulesLeftOut(const Manifest& saved) {
  std::set<std::string> modules;
  for (const Tensor& tensor : saved.tensors()) {
    if (tensor.exponent || tensor.shape.size() < 2) continue;
    std::vector<std::string> names = tensor.aliases;
    names.push_back(tensor.name);
    for (const std::string& name : names) {
      if (name.ends_with(".weight") || tensor.shape.size() == 3)
        modules.insert(name.substr(0, name.rfind('.')));
    }
  }
  return {modules.begin(), modules.end()};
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
  const Dtype served = rounded->rounds_to;
  ReplaceDtype(Dtype::kFloat32, served, config);
  // Masters often come with the config of the 16-bit model that they began as.
  // It stays if more of the weights still have its type.
  const auto weights_in = [&](Dtype dtype) {
    uint64_t count = 0;
    for (const Tensor& tensor : tensors) {
      if ((tensor.rounded ? served : tensor.dtype) == dtype)
        count += ElementCount(tensor.shape);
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

Quantization QuantizationOf(const ModelFiles& files) {
  Quantization found;
  const auto file = files.find(kConfigFile);
  nlohmann::json config =
      ParseJson(file != files.end() ? AsJson(file->second) : "");
  if (!config.is_object() || !config[kQuantizationKey].is_object())
    return found;
  nlohmann::json& given = config[kQuantizationKey];
  if (given["quant_method"].is_string()) found.method = given["quant_method"];
  const nlohmann::json block = given["weight_block_size"];
  if (block.is_array() && block.size() == 2 &&
      std::ranges::all_of(block, [](const nlohmann::json& side) {
        return side.is_number_unsigned() && side > 0 && side <= UINT32_MAX;
      })) {
    found.block = {block[0].get<uint64_t>(), block[1].get<uint64_t>()};
  }
  for (const char* key : {"modules_to_not_convert", "ignored_layers"}) {
    for (const nlohmann::json& name : given[key]) {
      if (name.is_string()) found.modules_left_out.push_back(name);
    }
  }
  return found;
}

absl::StatusOr<std::string> ConfigWithQuantization(std::string config,
                                                   const Manifest& saved) {
  const std::vector<Tensor>& tensors = saved.tensors();
  const bool fp8 = std::ranges::any_of(tensors, &Tensor::is_fp8);
  const bool as_it_came = std::ranges::any_of(tensors, [](const Tensor& one) {
    return one.dtype == Dtype::kFloat8E4m3fn;
  });
  if (fp8 && as_it_came) {
    return Invalid("some tensors are rounded to fp8, and others came in it");
  }
  if (!fp8 &&
      (as_it_came || config.find(kQuantizationKey) == std::string::npos))
    return config;
  RETURN_IF_ERROR(CheckConfig({{kConfigFile, config}}));
  auto parsed = nlohmann::ordered_json::parse(AsJson(config), nullptr, false);
  auto& quantization = parsed[kQuantizationKey];
  if (fp8) {
    quantization = {{"quant_method", "fp8"},
                    {"fmt", "e4m3"},
                    {"activation_scheme", "dynamic"},
                    {"weight_block_size", {kScaleBlock, kScaleBlock}},
                    {"modules_to_not_convert", ModulesLeftOut(saved)}};
  } else if (quantization.is_object() &&
             quantization["quant_method"] == "fp8") {
    parsed.erase(kQuantizationKey);
  } else {
    return config;
  }
  return absl::StrReplaceAll(parsed.dump(2) + "\n",
                             {{kForInfinity, "Infinity"}, {kForNan, "NaN"}});
}

}  // namespace unstick
