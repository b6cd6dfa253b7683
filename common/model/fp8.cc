#include "model/fp8.h"

#include <absl/strings/str_split.h>

#include <algorithm>
#include <map>
#include <string_view>

#include "base/text.h"
#include "model/names.h"
#include "model/saved_model.h"
#include "model/work_limits.h"

namespace unstick {
namespace {

// The matrices that engines and transformers never hold in fp8: embeddings,
// heads, routers, and GPT-2's, which are stored transposed.
bool StaysWide(std::string_view module) {
  constexpr std::string_view kWhole[] = {"wte",
                                         "wpe",
                                         "shared",
                                         "output",
                                         "score",
                                         "classifier",
                                         "gate",
                                         "c_attn",
                                         "c_proj",
                                         "c_fc",
                                         "shared_expert_gate"};
  constexpr std::string_view kParts[] = {"emb", "head", "norm", "router",
                                         "bias"};
  return std::ranges::count(kWhole, module) > 0 ||
         std::ranges::any_of(kParts, [&](std::string_view part) {
           return module.find(part) != std::string_view::npos;
         });
}

bool IsLinearWeight(const std::string& name, size_t rank) {
  const std::vector<std::string> words = absl::StrSplit(name, '.');
  if (words.size() < 2 || std::ranges::any_of(words, [](std::string_view word) {
        return word == "visual" || word.starts_with("vision_");
      })) {
    return false;
  }
  // Experts that a checkpoint keeps in one tensor are no matrix. Transformers
  // would load those and drop their scales.
  return rank == 2 && words.back() == "weight" && !StaysWide(words.rbegin()[1]);
}

}  // namespace

const char* FormatName(Format format, Mode mode) {
  if (format == Format::kFp8) return "fp8";
  return mode == Mode::kFp16 ? "fp16" : "bf16";
}

bool IsQuantized(const std::string& name, size_t rank, bool tied,
                 const Patterns& quantize) {
  bool names_some = false;
  bool is_named = false;
  for (const std::string& pattern : quantize) {
    if (pattern.starts_with('!')) {
      if (MatchesGlob(pattern.substr(1), name)) return false;
    } else {
      names_some = true;
      is_named |= MatchesGlob(pattern, name);
    }
  }
  if (names_some) return is_named && rank >= 2 && !tied;
  return !tied && IsLinearWeight(name, rank);
}

absl::StatusOr<int> ExponentOfShard(size_t shard, uint64_t count,
                                    const ReadShard& read) {
  constexpr uint64_t kStep = uint64_t{1} << 18;
  std::vector<uint32_t> masters;
  uint32_t largest = 0;
  for (uint64_t at = 0; at < count; at += kStep) {
    masters.resize(std::min(kStep, count - at));
    RETURN_IF_ERROR(read(shard, {at, masters.size()},
                         std::as_writable_bytes(std::span(masters)).data()));
    for (const uint32_t bits : masters) {
      const uint32_t magnitude = bits & kFp32Magnitude;
      largest = std::max(largest, magnitude < kFp32Infinity ? magnitude : 0);
    }
  }
  return ExponentFor(largest);
}

absl::StatusOr<std::vector<int>> ExponentsOfShards(const Layout& layout,
                                                   const ReadShard& read) {
  std::vector<int> exponents(layout.shards.size(), kLeastExponent);
  for (size_t i = 0; i < exponents.size(); ++i) {
    const Shard& shard = layout.shards[i];
    if (shard.dtype != Dtype::kFloat32) continue;
    ASSIGN_OR_RETURN(exponents[i],
                     ExponentOfShard(i, ElementCount(shard.region), read));
  }
  return exponents;
}

absl::StatusOr<Manifest> WithScales(const Manifest& manifest,
                                    const CheckpointLayout& layout) {
  ASSIGN_OR_RETURN(const SavedModel model, SavedModel::Of(manifest, layout));
  std::vector<Tensor> tensors = manifest.tensors();
  for (const Tensor& saved : model.manifest().tensors()) {
    if (!saved.is_fp8()) continue;
    if (saved.shape.size() < 2 || !saved.aliases.empty()) {
      return Invalid("tensor {} cannot be served in fp8, since it is {}",
                     Quoted(saved.name),
                     saved.aliases.empty() ? "no matrix" : "tied to another");
    }
    Tensor scale = {.name = WithoutWrappers(saved.name) + kScaleSuffix,
                    .shape = saved.shape,
                    .exponent = saved.exponent};
    if (scale.name != saved.name + kScaleSuffix) {
      return Invalid(
          "tensor {} cannot be served in fp8, since a part of its name is "
          "that of a wrapper",
          Quoted(saved.name));
    }
    if (manifest.Find(scale.name)) {
      return Invalid("in fp8 the sidecars make {}: leave it out of the masters",
                     Quoted(scale.name));
    }
    for (uint64_t& extent : std::span(scale.shape).last(2)) {
      extent = CeilDiv(extent, kScaleBlock);
    }
    tensors.push_back(std::move(scale));
  }
  RETURN_IF_ERROR(CheckTensors(tensors));
  return Manifest(std::move(tensors));
}

std::vector<Digest> DigestsOfScales(const Manifest& manifest) {
  const std::vector<Tensor>& tensors = manifest.tensors();
  std::vector<Digest> digests;
  // Of zeros, by their number. That of a constant is a multiple.
  std::map<uint64_t, Uint128> of_zeros;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].is_scale()) continue;
    const uint64_t count = ElementCount(tensors[i].shape);
    const auto [known, is_new] = of_zeros.emplace(count, 0);
    for (uint64_t index = 0; is_new && index < count; ++index) {
      known->second += DigestTerm(0, index);
    }
    digests.resize(tensors.size());
    digests[i].Add(known->second *
                   (ScaleBits(tensors[i].exponent.value_or(0)) + 1));
  }
  return digests;
}

}  // namespace unstick
