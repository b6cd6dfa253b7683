// Public models' tensors, and the usual ways to divide them among ranks.
#ifndef UNSTICK_BENCH_SHAPES_H_
#define UNSTICK_BENCH_SHAPES_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "model/layout.h"

namespace unstick::bench {

struct Weight {
  std::string name;
  Shape shape;
  std::optional<size_t> cut =
      {};  // The dimension that tensor parallelism cuts.
  std::optional<uint64_t> expert = {};  // If it is a routed expert's.
  bool fuses_experts = false;           // Its rows are experts.
};
using Model = std::vector<Weight>;

inline constexpr uint64_t kExperts = 256;  // In a layer of DeepSeek-V3.

// As in their Hugging Face checkpoints, cut off after `most_layers`.
Model Llama2Of7B(uint64_t most_layers);
Model Llama3Of70B(uint64_t most_layers);
Model DeepSeekV3(uint64_t most_layers);
// With a layer's routed experts in two tensors, as Transformers 5 holds them.
Model DeepSeekV3Fused(uint64_t most_layers);

struct Parallelism {
  uint64_t ranks = 1;         // Those that cut the tensors other than experts.
  uint64_t expert_ranks = 1;  // Those that deal out the experts.
};

// FSDP2: all the ranks that have a tensor cut it by rows.
Layout TrainerLayout(const Model& model, Parallelism trainer, uint64_t rank);

// Tensor parallelism, with whole experts.
Layout EngineLayout(const Model& model, Parallelism engine, uint64_t rank);

}  // namespace unstick::bench

#endif  // UNSTICK_BENCH_SHAPES_H_
