#include "bridge/engines/adapter.h"

#include <re2/re2.h>

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "bridge/engines/version_folders.h"
#include "checkpoint/json.h"
#include "checkpoint/model_config.h"

namespace unstick {
namespace {

constexpr char kMerge[] = R"(train with lora="merged")";

// PEFT's options under which an adapter is more than a sum of products B A.
constexpr const char* kUnservedOptions[] = {"alora_invocation_tokens",
                                            "arrow_config",
                                            "kasa_config",
                                            "layer_replication",
                                            "lora_bias",
                                            "modules_to_save",
                                            "target_parameters",
                                            "trainable_token_indices",
                                            "use_bdlora",
                                            "use_dora",
                                            "use_qalora"};
constexpr const char* kScalingOptions[] = {"alpha_pattern", "rank_pattern",
                                           "use_rslora"};

bool IsOptionSet(const Json& config, const std::string& option) {
  const Json& value = At(config, "/" + option);
  return !value.empty() && value != false;
}

absl::Status CheckAdapterRoute(const v1::EngineSpec& spec,
                               v1::EngineRoute route, const Identity& engine) {
  if (route == v1::ENGINE_ROUTE_NCCL) {
    return Refused(
        "the NCCL route cannot carry an adapter: install the unstick package "
        "in the engine's environment and use the plug-in route, or {}",
        kMerge);
  }
  if (!spec.reload_path().empty()) {
    return Refused(
        "this engine has a route of its own for adapters: leave out "
        "--reload-path");
  }
  if (route == v1::ENGINE_ROUTE_FOLDER && !engine.adapters.replaces) {
    return Refused(
        "it cannot replace an adapter from a folder while requests wait for "
        "it: use the plug-in route, or {}",
        kMerge);
  }
  if (!spec.rename().empty()) return Refused("an adapter takes no --rename");
  if (engine.adapters.lacking.empty()) return absl::OkStatus();
  return Refused("it cannot serve an adapter: {}", engine.adapters.lacking);
}

absl::Status CheckAdapterOptions(const Json& config,
                                 const AdapterSupport& support) {
  if (TextAt(config, "/peft_type") != "LORA") {
    return Refused(
        "engines serve only LoRA adapters, and the peft_type in {} is {}",
        kAdapterConfigFile, Quoted(TextAt(config, "/peft_type")));
  }
  for (const char* option : kUnservedOptions) {
    if (!IsOptionSet(config, option)) continue;
    return Refused("it cannot serve an adapter with {}: {}", option, kMerge);
  }
  for (const char* option : kScalingOptions) {
    if (support.scales_like_peft || !IsOptionSet(config, option)) continue;
    return Refused("it would ignore the adapter's {}, and scale it wrongly: {}",
                   option, kMerge);
  }
  return absl::OkStatus();
}

absl::Status CheckAdapterTensor(const Tensor& tensor,
                                const AdapterSupport& support) {
  static const auto* const factor =
      new RE2(R"(.+\.lora_(?:([AB])\.weight|embedding_([AB])))");
  std::string of_linear;
  std::string of_embedding;
  if (!RE2::FullMatch(tensor.name, *factor, &of_linear, &of_embedding) ||
      tensor.shape.size() != 2 || !tensor.aliases.empty()) {
    return Refused(
        "it serves only an adapter's own matrices A and B, and not tensor {}: "
        "{}",
        Quoted(tensor.name), kMerge);
  }
  if (tensor.name.find(".experts.") != std::string::npos) {
    return Refused("an adapter of experts, such as {}, cannot be verified: {}",
                   Quoted(tensor.name), kMerge);
  }
  const uint64_t rank = tensor.shape[of_linear + of_embedding == "A" ? 0 : 1];
  if (support.max_rank > 0 && rank > support.max_rank) {
    return Refused(
        "tensor {} has rank {}, and it takes {} at most: start it with a "
        "--max-lora-rank of {} or more",
        Quoted(tensor.name), rank, support.max_rank, rank);
  }
  const std::string_view served = DtypeName(tensor.served_dtype());
  if (support.dtype.empty() || support.dtype == served) return absl::OkStatus();
  return Refused(
      "it would cast tensor {} from {} to {}: start it with --dtype {}",
      Quoted(tensor.name), served, Printable(support.dtype), served);
}

// Engines pass over what they have no place for, and only the plug-in sees it.
absl::Status CheckSurelyTaken(const Tensor& tensor,
                              const AdapterSupport& support) {
  static const auto* const in_layer =
      new RE2(R"(^base_model\.model\.model\.(language_model\.)?layers\.\d+\.)");
  if (support.limits_modules) {
    return Refused(
        "it may ignore some of the adapter in silence: start it without "
        "--lora-target-modules, or use the plug-in route");
  }
  if (RE2::PartialMatch(tensor.name, *in_layer)) return absl::OkStatus();
  return Refused(
      "it may ignore tensor {} in silence, which is outside the language "
      "model's layers: use the plug-in route",
      Quoted(tensor.name));
}

// Null if the server lists no such model. An adapter's entry has a parent.
absl::StatusOr<Json> ListedModel(const Http& http, const std::string& name) {
  ASSIGN_OR_RETURN(const Json models, http.Get("/v1/models"));
  for (const Json& model : At(models, "/data")) {
    if (TextAt(model, "/id") == name) return model;
  }
  return Json();
}

}  // namespace

bool IsAdapter(const Shipment& shipment) {
  return IsAdapter(shipment.definition->files);
}

absl::Status CheckAdapter(const Shipment& shipment, const v1::EngineSpec& spec,
                          v1::EngineRoute route, const Identity& engine) {
  // What any other server makes of a folder is its own affair.
  if (engine.kind == "other") return absl::OkStatus();
  RETURN_IF_ERROR(CheckAdapterRoute(spec, route, engine));
  if (!shipment.names.skipped.empty()) {
    return Refused(
        "--skip may leave out tensors of the base, but not the adapter's {}",
        Quoted(shipment.names.skipped.begin()->first));
  }
  RETURN_IF_ERROR(CheckAdapterOptions(
      ParseJson(shipment.definition->files.at(kAdapterConfigFile)),
      engine.adapters));
  for (const Tensor& tensor : shipment.model.manifest().tensors()) {
    RETURN_IF_ERROR(CheckAdapterTensor(tensor, engine.adapters));
    if (route == v1::ENGINE_ROUTE_FOLDER)
      RETURN_IF_ERROR(CheckSurelyTaken(tensor, engine.adapters));
  }
  return absl::OkStatus();
}

std::string AdapterSource(const v1::EngineSpec& spec) {
  if (spec.folder().empty()) return "unstick:" + spec.run();
  return EngineLinkIn(spec.folder(), spec.name());
}

absl::Status CheckNoAdapterLeft(const Http& http, const v1::EngineSpec& spec,
                                const Identity& engine) {
  if (!engine.adapters.lacking.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Json entry, ListedModel(http, spec.run()));
  if (TextAt(entry, "/root") != AdapterSource(spec)) return absl::OkStatus();
  return Refused(
      "the run is now a whole model, but requests for its name, {}, would get "
      "its old adapter: unload that first",
      Quoted(spec.run()));
}

absl::Status AdapterName::CheckFree() const {
  ASSIGN_OR_RETURN(const Json entry,
                   ListedModel(context_.http, context_.spec.run()));
  if (entry.is_null() || TextAt(entry, "/root") == source_)
    return absl::OkStatus();
  if (At(entry, "/parent").is_null()) {
    return Refused(
        "the adapter takes the run's name, {}, which its base has: give it "
        "another --served-model-name",
        Quoted(context_.spec.run()));
  }
  if (context_.server.identity().adapters.replaces) return absl::OkStatus();
  return Refused(
      "it has another adapter with the run's name, {}: unload that first",
      Quoted(context_.spec.run()));
}

absl::Status AdapterName::CheckListed() const {
  ASSIGN_OR_RETURN(const Json entry,
                   ListedModel(context_.http, context_.spec.run()));
  if (TextAt(entry, "/root") == source_) return absl::OkStatus();
  return WrongBits("its adapter {} has been {}", Quoted(context_.spec.run()),
                   entry.is_null() ? "unloaded" : "replaced");
}

}  // namespace unstick
