#include "bridge/engines/quantization.h"

#include <algorithm>

#include "base/text.h"
#include "bridge/engines/adapter.h"
#include "model/fp8.h"

namespace unstick {
namespace {

constexpr char kStartFromFolder[] =
    "start it, with no --quantization, from a folder that `unstick pull` or "
    "`unstick round --format fp8` wrote";

// Its own may also have come as they were in a quantized checkpoint.
bool HasOnlyWideWeights(const Shipment& shipment) {
  return !IsAdapter(shipment) &&
         std::ranges::none_of(
             shipment.model.run().tensors(), [](const Tensor& one) {
               const Dtype dtype = one.served_dtype();
               return one.shape.size() > 1 && dtype != Dtype::kBool &&
                      (SizeOf(dtype) == 1 || dtype == Dtype::kInt32);
             });
}

absl::Status CheckScalesGoAlong(const Shipment& shipment) {
  for (const Tensor& tensor : shipment.model.manifest().tensors()) {
    if (!tensor.is_fp8() || !shipment.names.Sent(tensor.name) ||
        shipment.names.Sent(tensor.name + kScaleSuffix)) {
      continue;
    }
    return Refused(
        "the rules skip the scale of {}, without which its fp8 values mean "
        "nothing",
        Quoted(tensor.name));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckQuantization(const Shipment& shipment,
                               const v1::EngineSpec& spec,
                               v1::EngineRoute route, const Identity& engine) {
  if (shipment.definition->rounding.format != Format::kFp8) {
    if (!engine.has_fp8_checkpoint || !HasOnlyWideWeights(shipment))
      return absl::OkStatus();
    return Refused(
        "it was started from an fp8 checkpoint, and would cast the run's "
        "16-bit weights with no scale: serve the run in the format fp8");
  }
  RETURN_IF_ERROR(CheckScalesGoAlong(shipment));
  if (engine.quantization == "") {
    return Refused("it expects bf16 weights, but the run's format is fp8: {}",
                   kStartFromFolder);
  }
  if (engine.quantization && !engine.quantization->ends_with("fp8")) {
    return Refused(
        "it quantizes by {}, but the run's weights are fp8 already: {}",
        Quoted(*engine.quantization), kStartFromFolder);
  }
  // The plug-in and SGLang's weight checker find the scales by themselves. A
  // server with a reload path of its own reads the folder's config.
  if (engine.has_fp8_checkpoint || route == v1::ENGINE_ROUTE_PLUGIN ||
      !spec.reload_path().empty() ||
      (route == v1::ENGINE_ROUTE_NCCL && engine.kind == "sglang")) {
    return absl::OkStatus();
  }
  return Refused(
      "by this route nothing shows that it has a place for the scales of fp8 "
      "weights: use the plug-in");
}

std::string OwnQuantization(const Shipment& shipment, const Identity& engine) {
  return HasOnlyWideWeights(shipment) ? engine.quantization.value_or("") : "";
}

}  // namespace unstick
