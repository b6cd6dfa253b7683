#include "model/exponents.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "model/fp8.h"
#include "model/limits.h"
#include "model/names.h"
#include "model/work_limits.h"

namespace unstick {
namespace {

// What the ranks that give such a list give, which must be the same.
template <typename List>
absl::StatusOr<List> ListAsked(std::span<const Declaration> ranks,
                               const char* name, List Settings::*field,
                               Format format) {
  const List* first = nullptr;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const List& asked = ranks[rank].settings->*field;
    if (asked.empty()) continue;
    if (format != Format::kFp8) {
      return Invalid("{} applies only to format fp8", name);
    }
    if (first != nullptr && asked != *first) {
      return Invalid("rank {} disagrees with an earlier one on {}", rank, name);
    }
    first = &asked;
  }
  return first != nullptr ? *first : List();
}

// For each tensor, the least exponent that all its shards allow. Empty unless
// every rank has said.
std::vector<int> LeastExponents(std::span<const Declaration> ranks,
                                const Manifest& manifest) {
  std::vector<int> least(manifest.tensors().size(), kLeastExponent);
  for (const Declaration& rank : ranks) {
    const Layout& layout = *rank.layout;
    if (layout.exponents.size() != layout.shards.size()) return {};
    for (size_t i = 0; i < layout.shards.size(); ++i) {
      int& of_tensor =
          least[manifest.Find(WithoutWrappers(layout.shards[i].name))
                    .value_or(0)];
      of_tensor = std::max(of_tensor, layout.exponents[i]);
    }
  }
  return least;
}

}  // namespace

absl::Status TakeExponents(std::span<const Declaration> ranks,
                           const Definition* run, Definition& into) {
  const Format format = into.rounding.format;
  ASSIGN_OR_RETURN(const Patterns quantize,
                   ListAsked(ranks, "quantize", &Settings::quantize, format));
  ASSIGN_OR_RETURN(const Exponents named,
                   ListAsked(ranks, "exponents", &Settings::exponents, format));
  if (format != Format::kFp8) return absl::OkStatus();
  if (run != nullptr && run->rounding.format != format) return absl::OkStatus();

  std::vector<Tensor> tensors = into.manifest.tensors();
  RETURN_IF_ERROR(CheckCount(tensors.size() * quantize.size(),
                             "pairs of a quantize pattern and a name",
                             kMaxPatternMatches));
  for (const auto& [name, exponent] : named) {
    const auto position = into.manifest.Find(WithoutWrappers(name));
    if (!position || !tensors[*position].rounded) {
      return Invalid("{} has an exponent, but is no tensor that is rounded",
                     Quoted(name));
    }
    tensors[*position].exponent = exponent;
  }
  const std::vector<int> least = LeastExponents(ranks, into.manifest);
  for (size_t i = 0; named.empty() && i < tensors.size(); ++i) {
    Tensor& tensor = tensors[i];
    if (!tensor.rounded) continue;
    const bool chosen = IsQuantized(tensor.name, tensor.shape.size(),
                                    !tensor.aliases.empty(), quantize);
    if (run == nullptr && chosen && least.empty()) {
      return Invalid(
          "to start a run in fp8, every rank must ask for that format");
    }
    if (run == nullptr) {
      if (chosen) tensor.exponent = least[i];
    } else if (const auto known = run->manifest.Find(tensor.name)) {
      // Patterns that choose otherwise than the run did show as a difference.
      const std::optional<int> of_run =
          run->manifest.tensors()[*known].exponent;
      if (quantize.empty() ? of_run.has_value() : chosen)
        tensor.exponent = of_run.value_or(0);
    }
  }
  if (run == nullptr && std::ranges::none_of(tensors, &Tensor::is_fp8)) {
    return Invalid(
        "no tensor would be served in fp8, which is for the float32 weights of "
        "linear layers: name the tensors with --quantize, or quantize=");
  }
  ASSIGN_OR_RETURN(into.manifest,
                   WithScales(Manifest(std::move(tensors)), into.layout));
  return absl::OkStatus();
}

void WarnOfFp8Choice(const Patterns& quantize, const Manifest& manifest,
                     std::vector<std::string>& warnings) {
  const std::vector<Tensor>& tensors = manifest.tensors();
  for (const std::string& pattern : quantize) {
    if (pattern.starts_with('!') ||
        std::ranges::any_of(tensors, [&](const Tensor& tensor) {
          return tensor.is_fp8() && MatchesGlob(pattern, tensor.name);
        })) {
      continue;
    }
    warnings.push_back(fmt::format(
        "the quantize pattern {} matches no float32 matrix that is not tied",
        Quoted(pattern)));
  }
  const auto ragged = std::ranges::find_if(tensors, [](const Tensor& tensor) {
    return tensor.is_fp8() && tensor.shape.back() > kScaleBlock &&
           tensor.shape.back() % kScaleBlock != 0;
  });
  if (ragged == tensors.end()) return;
  warnings.push_back(fmt::format(
      "the rows of {} have {} weights, which is no multiple of {}: vLLM, "
      "SGLang and transformers refuse many such models in block fp8",
      Quoted(ragged->name), ragged->shape.back(), kScaleBlock));
}

}  // namespace unstick
