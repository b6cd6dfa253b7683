#include "model/exponents.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "model/fp8.h"
#include "model/limits.h"
#include "model/names.h"
#include "model/saved_model.h"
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

// For each of the run's tensors. The patterns are for the checkpoint's names.
absl::StatusOr<std::vector<bool>> Chosen(const Definition& definition,
                                         const Patterns& quantize) {
  ASSIGN_OR_RETURN(const SavedModel model,
                   SavedModel::Of(definition.manifest, definition.layout));
  RETURN_IF_ERROR(CheckCount(model.tensors().size() * quantize.size(),
                             "pairs of a quantize pattern and a name",
                             kMaxPatternMatches));
  std::vector<bool> chosen(model.run().tensors().size());
  std::vector<const std::string*> decided_by(chosen.size());
  for (const SavedTensor& saved : model.tensors()) {
    const bool wanted = IsQuantized(saved.name, saved.shape.size(),
                                    !saved.aliases.empty(), quantize);
    for (const SavedTensor::Part& part : saved.parts) {
      const size_t source = model.SourceOf(part);
      if (decided_by[source] != nullptr && chosen[source] != wanted) {
        return Invalid(
            "{} and {} are parts of {}, so fp8 is for both or for neither",
            Quoted(*decided_by[source]), Quoted(saved.name),
            Quoted(part.tensor));
      }
      decided_by[source] = &saved.name;
      chosen[source] = wanted;
    }
  }
  return chosen;
}

bool LacksSomeOf(const Definition& run, const Manifest& given) {
  return std::ranges::any_of(run.manifest.tensors(), [&](const Tensor& tensor) {
    return !tensor.is_scale() && !given.Find(tensor.name);
  });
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
  // The comparison with the run says better what is wrong.
  if (run != nullptr &&
      (run->rounding.format != format || LacksSomeOf(*run, into.manifest))) {
    return absl::OkStatus();
  }

  std::vector<Tensor> tensors = into.manifest.tensors();
  for (const auto& [name, exponent] : named) {
    const auto position = into.manifest.Find(WithoutWrappers(name));
    if (!position || !tensors[*position].rounded) {
      return Invalid("{} has an exponent, but is no tensor that is rounded",
                     Quoted(name));
    }
    tensors[*position].exponent = exponent;
  }
  ASSIGN_OR_RETURN(const std::vector<bool> chosen, Chosen(into, quantize));
  const std::vector<int> least = LeastExponents(ranks, into.manifest);
  for (size_t i = 0; i < tensors.size(); ++i) {
    Tensor& tensor = tensors[i];
    if (!tensor.rounded || tensor.exponent) continue;
    if (run == nullptr && chosen[i] && least.empty()) {
      return Invalid(
          "to start a run in fp8, every rank must ask for that format");
    }
    if (run == nullptr) {
      if (chosen[i]) tensor.exponent = least[i];
    } else if (const auto known = run->manifest.Find(tensor.name)) {
      // Patterns that choose otherwise than the run did show as a difference.
      const std::optional<int> of_run =
          run->manifest.tensors()[*known].exponent;
      if (quantize.empty() ? of_run.has_value() : chosen[i])
        tensor.exponent = of_run.value_or(0);
    }
  }
  if (run == nullptr && std::ranges::none_of(tensors, &Tensor::is_fp8)) {
    return Invalid(
        "no tensor would be served in fp8: it is for float32 matrices that are "
        "named as linear layers' weights, or whose whole names match a pattern "
        "of --quantize or quantize=");
  }
  ASSIGN_OR_RETURN(into.manifest,
                   WithScales(Manifest(std::move(tensors)), into.layout));
  return absl::OkStatus();
}

void WarnOfFp8Choice(const Patterns& quantize, const Definition& definition,
                     std::vector<std::string>& warnings) {
  if (definition.rounding.format != Format::kFp8) return;
  const auto model = SavedModel::Of(definition.manifest, definition.layout);
  if (!model.ok()) return;
  const std::vector<Tensor>& tensors = model->manifest().tensors();
  for (const std::string& pattern : quantize) {
    const bool leaves_out = pattern.starts_with('!');
    const std::string glob = pattern.substr(leaves_out ? 1 : 0);
    if (std::ranges::any_of(tensors, [&](const Tensor& tensor) {
          return (leaves_out || tensor.is_fp8()) &&
                 MatchesGlob(glob, tensor.name);
        })) {
      continue;
    }
    warnings.push_back(
        fmt::format("the quantize pattern {} matches no {}", Quoted(pattern),
                    leaves_out ? "tensor of the checkpoint"
                               : "float32 matrix that is not tied"));
  }
  const auto zeros = std::ranges::find_if(tensors, [](const Tensor& tensor) {
    return tensor.is_fp8() && tensor.exponent == kLeastExponent &&
           ElementCount(tensor.shape) > 0;
  });
  if (zeros != tensors.end()) {
    warnings.push_back(fmt::format(
        "{} is all zeros, so its exponent leaves it no room to learn: leave it "
        "out of fp8, or give it one with exponents=",
        Quoted(zeros->name)));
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
