// What Unstick reads and changes in a model's config.json, or an adapter's.
#ifndef UNSTICK_CHECKPOINT_MODEL_CONFIG_H_
#define UNSTICK_CHECKPOINT_MODEL_CONFIG_H_

#include <cstdint>
#include <string>
#include <vector>

#include "base/status.h"
#include "checkpoint/widen.h"
#include "model/definition.h"

namespace unstick {

inline constexpr char kConfigFile[] = "config.json";
inline constexpr char kAdapterConfigFile[] = "adapter_config.json";

// Whether the weights that go with these files are a PEFT adapter.
inline bool IsAdapter(const ModelFiles& files) {
  return files.contains(kAdapterConfigFile);
}

// Refuses a config that cannot be read, since it decides on the tie.
absl::Status CheckConfig(const ModelFiles& files);

enum class HeadTie : uint8_t {
  kNo,
  kIfEqual,  // The config allows it, so equal copies are one tensor.
  kLmHead,   // Also, a missing lm_head.weight is the embedding.
};

// Whether the model's head is its embedding.
HeadTie HeadTieOf(const ModelFiles& files);

// With the type that masters are rounded to as the model's dtype. Otherwise
// engines would load the weights in another type than the one served.
std::string ConfigAsServed(std::string config, const Manifest& manifest);

// What a config's `quantization_config` says, or else the defaults.
struct Quantization {
  std::string method = {};
  ScaleBlock block = {};
  std::vector<std::string> modules_left_out = {};
};
Quantization QuantizationOf(const ModelFiles& files);

// With the `quantization_config` of these saved tensors if some are rounded to
// fp8, and without one for fp8 if they have been widened from it.
absl::StatusOr<std::string> ConfigWithQuantization(std::string config,
                                                   const Manifest& saved);

}  // namespace unstick

#endif  // UNSTICK_CHECKPOINT_MODEL_CONFIG_H_
