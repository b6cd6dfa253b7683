#include "bench/shapes.h"

#include <algorithm>
#include <span>
#include <string_view>
#include <utility>

namespace unstick::bench {
namespace {

constexpr size_t kRows = 0;
constexpr size_t kColumns = 1;

Model Ends(uint64_t words, uint64_t hidden) {
  return {{"model.embed_tokens.weight", {words, hidden}, kRows},
          {"model.norm.weight", {hidden}},
          {"lm_head.weight", {words, hidden}, kRows}};
}

// Returns the prefix of the layer's names.
std::string StartLayer(uint64_t layer, uint64_t hidden, Model& model) {
  std::string at = fmt::format("model.layers.{}.", layer);
  model.push_back({at + "input_layernorm.weight", {hidden}});
  model.push_back({at + "post_attention_layernorm.weight", {hidden}});
  return at;
}

void AddMlp(const std::string& at, uint64_t hidden, uint64_t inner,
            std::optional<uint64_t> expert, Model& model) {
  model.push_back({at + "gate_proj.weight", {inner, hidden}, kRows, expert});
  model.push_back({at + "up_proj.weight", {inner, hidden}, kRows, expert});
  model.push_back({at + "down_proj.weight", {hidden, inner}, kColumns, expert});
}

Model Llama(uint64_t layers, uint64_t words, uint64_t hidden, uint64_t keys,
            uint64_t inner) {
  Model model = Ends(words, hidden);
  for (uint64_t layer = 0; layer < layers; ++layer) {
    const std::string at = StartLayer(layer, hidden, model);
    const std::string attn = at + "self_attn.";
    model.push_back({attn + "q_proj.weight", {hidden, hidden}, kRows});
    model.push_back({attn + "k_proj.weight", {keys, hidden}, kRows});
    model.push_back({attn + "v_proj.weight", {keys, hidden}, kRows});
    model.push_back({attn + "o_proj.weight", {hidden, hidden}, kColumns});
    AddMlp(at + "mlp.", hidden, inner, {}, model);
  }
  return model;
}

// As torch.chunk cuts, which may leave the last parts empty.
Shard PartOf(const Weight& weight, size_t dimension, uint64_t part,
             uint64_t parts) {
  const uint64_t size = weight.shape[dimension];
  const uint64_t each = CeilDiv(size, parts);
  Box box = {Shape(weight.shape.size()), weight.shape};
  box.offset[dimension] = std::min(size, part * each);
  box.extent[dimension] = std::min(each, size - box.offset[dimension]);
  return {weight.name, Dtype::kFloat32, weight.shape, std::move(box)};
}

bool HasExpert(uint64_t expert, uint64_t expert_ranks, uint64_t rank) {
  return expert * expert_ranks / kExperts == rank % expert_ranks;
}

}  // namespace

Model Llama2Of7B(uint64_t most_layers) {
  return Llama(std::min<uint64_t>(32, most_layers), /*words=*/32000,
               /*hidden=*/4096, /*keys=*/4096, /*inner=*/11008);
}

Model Llama3Of70B(uint64_t most_layers) {
  return Llama(std::min<uint64_t>(80, most_layers), /*words=*/128256,
               /*hidden=*/8192, /*keys=*/1024, /*inner=*/28672);
}

Model DeepSeekV3(uint64_t most_layers) {
  constexpr uint64_t kHidden = 7168;
  constexpr uint64_t kDenseLayers = 3;
  constexpr uint64_t kExpertInner = 2048;
  Model model = Ends(/*words=*/129280, kHidden);
  for (uint64_t i = 0; i < std::min<uint64_t>(61, most_layers); ++i) {
    const std::string at = StartLayer(i, kHidden, model);
    const std::string attn = at + "self_attn.";
    model.push_back({attn + "q_a_proj.weight", {1536, kHidden}});
    model.push_back({attn + "q_a_layernorm.weight", {1536}});
    model.push_back({attn + "q_b_proj.weight", {24576, 1536}, kRows});
    model.push_back({attn + "kv_a_proj_with_mqa.weight", {576, kHidden}});
    model.push_back({attn + "kv_a_layernorm.weight", {512}});
    model.push_back({attn + "kv_b_proj.weight", {32768, 512}, kRows});
    model.push_back({attn + "o_proj.weight", {kHidden, 16384}, kColumns});
    if (i < kDenseLayers) {
      AddMlp(at + "mlp.", kHidden, /*inner=*/18432, {}, model);
      continue;
    }
    model.push_back({at + "mlp.gate.weight", {kExperts, kHidden}});
    model.push_back({at + "mlp.gate.e_score_correction_bias", {kExperts}});
    AddMlp(at + "mlp.shared_experts.", kHidden, kExpertInner, {}, model);
    // vLLM replicates these where it has tensor, data and expert parallelism.
    for (Weight& shared : std::span(model).last(3)) shared.cut.reset();
    for (uint64_t expert = 0; expert < kExperts; ++expert) {
      AddMlp(fmt::format("{}mlp.experts.{}.", at, expert), kHidden,
             kExpertInner, expert, model);
    }
  }
  return model;
}

Model DeepSeekV3Fused(uint64_t most_layers) {
  Model model;
  for (const Weight& weight : DeepSeekV3(most_layers)) {
    if (!weight.expert) model.push_back(weight);
    constexpr std::string_view kFirst = "0.gate_proj.weight";
    if (weight.expert != 0 || !weight.name.ends_with(kFirst)) continue;
    const std::string at =
        weight.name.substr(0, weight.name.size() - kFirst.size());
    const uint64_t inner = weight.shape[0];
    const uint64_t hidden = weight.shape[1];
    model.push_back(
        {at + "gate_up_proj", {kExperts, 2 * inner, hidden}, {}, {}, true});
    model.push_back(
        {at + "down_proj", {kExperts, hidden, inner}, {}, {}, true});
  }
  return model;
}

Layout TrainerLayout(const Model& model, Parallelism trainer, uint64_t rank) {
  Layout layout;
  for (const Weight& weight : model) {
    const uint64_t group = weight.expert ? trainer.expert_ranks : 1;
    if (weight.expert && !HasExpert(*weight.expert, group, rank)) continue;
    layout.shards.push_back(
        PartOf(weight, kRows, rank / group, trainer.ranks / group));
  }
  return layout;
}

Layout EngineLayout(const Model& model, Parallelism engine, uint64_t rank) {
  Layout layout;
  for (const Weight& weight : model) {
    if (weight.expert &&
        !HasExpert(*weight.expert, engine.expert_ranks, rank)) {
      continue;
    }
    uint64_t parts = weight.cut && !weight.expert ? engine.ranks : 1;
    if (weight.fuses_experts) parts = engine.expert_ranks;
    layout.shards.push_back(
        PartOf(weight, weight.cut.value_or(kRows), rank % parts, parts));
  }
  return layout;
}

}  // namespace unstick::bench
