#include "model/shard_plan.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/text.h"
#include "model/exponents.h"
#include "model/fp8.h"
#include "model/limits.h"
#include "model/names.h"
#include "model/saved_model.h"
#include "model/ties.h"
#include "model/tiling.h"
#include "model/work_limits.h"

namespace unstick {
namespace {

std::string Show(uint64_t value) { return std::to_string(value); }
std::string Show(Mode mode) { return std::string(ModeName(mode)); }
std::string Show(Format format) {
  return FormatName(format, Mode::kStochastic);
}
std::string Show(const Patterns& patterns) {
  return "[" + JoinSome(std::vector(patterns.begin(), patterns.end())) + "]";
}

// Overwrites `value` with what the ranks ask for, if any does.
template <typename T>
absl::Status TakeSetting(std::span<const Declaration> ranks, const char* name,
                         std::optional<T> Settings::*field, T& value) {
  std::optional<size_t> first;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const std::optional<T>& asked = ranks[rank].settings->*field;
    if (!asked) continue;
    if (first && *asked != value) {
      return Invalid("ranks disagree on {}: rank {} has {}, rank {} has {}",
                     name, *first, Show(value), rank, Show(*asked));
    }
    if (!first) first = rank;
    value = *asked;
  }
  return absl::OkStatus();
}

absl::Status TakeSettings(std::span<const Declaration> ranks,
                          Definition& into) {
  Rounding& rounding = into.rounding;
  RETURN_IF_ERROR(TakeSetting(ranks, "seed", &Settings::seed, rounding.seed));
  RETURN_IF_ERROR(TakeSetting(ranks, "mode", &Settings::mode, rounding.mode));
  RETURN_IF_ERROR(TakeSetting(ranks, "redraw_every", &Settings::redraw_every,
                              rounding.redraw_every));
  RETURN_IF_ERROR(
      TakeSetting(ranks, "format", &Settings::format, rounding.format));
  RETURN_IF_ERROR(TakeSetting(ranks, "keep", &Settings::keep, into.keep));
  for (const Declaration& rank : ranks) {
    if (rank.settings->files.empty()) continue;
    into.files = rank.settings->files;
    break;
  }
  for (const Declaration& rank : ranks) {
    if (const auto& layout = rank.settings->layout) {
      into.layout = *layout;
      break;
    }
  }
  if (rounding.mode != Mode::kStochastic && rounding.redraw_every != 1) {
    return Invalid("redraw_every is {}, but it applies only to mode stochastic",
                   rounding.redraw_every);
  }
  if (rounding.format == Format::kFp8 && rounding.mode == Mode::kFp16) {
    return Invalid(
        "mode fp16 has no meaning in format fp8: use stochastic, held or "
        "nearest");
  }
  return absl::OkStatus();
}

bool Matches(const std::string& pattern, const Tensor& tensor) {
  return MatchesGlob(pattern, tensor.name) ||
         std::any_of(tensor.aliases.begin(), tensor.aliases.end(),
                     [&](auto& alias) { return MatchesGlob(pattern, alias); });
}

// Stripping wrappers must not merge two of a rank's tensors unnoticed.
absl::Status CheckNamesStayApart(const Layout& layout) {
  absl::flat_hash_map<std::string, const std::string*> given_as;
  for (const Shard& shard : layout.shards) {
    const auto entry =
        given_as.try_emplace(WithoutWrappers(shard.name), &shard.name).first;
    if (*entry->second != shard.name) {
      return Invalid("tensors {} and {} are both {} without their wrappers",
                     Quoted(*entry->second), Quoted(shard.name),
                     Quoted(entry->first));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Manifest> MakeManifest(std::span<const Declaration> ranks,
                                      const Patterns& keep, Mode mode,
                                      const Ties& ties) {
  struct Seen {
    const Shard* shard;
    size_t rank;
  };
  absl::flat_hash_map<std::string, Seen> seen;
  std::vector<Tensor> tensors;
  uint64_t names = 0;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    RETURN_IF_ERROR(CheckNamesStayApart(*ranks[rank].layout));
    for (const Shard& shard : ranks[rank].layout->shards) {
      Tensor tensor = {ties.Canonical(shard.name), shard.shape, shard.dtype};
      const auto [entry, is_new] =
          seen.try_emplace(tensor.name, Seen{&shard, rank});
      const Shard& first = *entry->second.shard;
      if (first.dtype != shard.dtype || first.shape != shard.shape) {
        return Invalid("tensor {} is {} on rank {}, but {} is {} on rank {}",
                       Quoted(first.name), FormatType(first.dtype, first.shape),
                       entry->second.rank, Quoted(shard.name),
                       FormatType(shard.dtype, shard.shape), rank);
      }
      if (!is_new) continue;
      tensor.aliases = ties.Aliases(tensor.name);
      names += 1 + tensor.aliases.size();
      RETURN_IF_ERROR(CheckCount(names, "tensors and aliases", kMaxNames));
      tensors.push_back(std::move(tensor));
    }
  }
  if (tensors.empty()) return Invalid("there are no tensors to publish");
  for (const Declaration& rank : ranks) {
    for (const Tie& tie : rank.layout->ties) {
      if (seen.contains(ties.Canonical(tie[0]))) continue;
      return Invalid("there is no tensor {}, nor one tied to it",
                     Quoted(tie[0]));
    }
  }
  RETURN_IF_ERROR(CheckCount(names * keep.size(),
                             "pairs of a keep pattern and a name",
                             kMaxPatternMatches));
  for (Tensor& tensor : tensors) {
    tensor.rounded = tensor.dtype == Dtype::kFloat32 &&
                     std::none_of(keep.begin(), keep.end(), [&](auto& pattern) {
                       return Matches(pattern, tensor);
                     });
    tensor.rounds_to = ServedDtype(mode);
  }
  RETURN_IF_ERROR(CheckTensors(tensors));
  return Manifest(std::move(tensors));
}

absl::Status CheckSameRun(const Definition& run, const Definition& given) {
  std::vector<std::string> found;
  const auto compare = [&](const char* name, auto old, auto now) {
    if (old == now) return;
    found.push_back(
        fmt::format("{} is {}, not {}", name, Show(now), Show(old)));
  };
  compare("seed", run.rounding.seed, given.rounding.seed);
  compare("mode", run.rounding.mode, given.rounding.mode);
  compare("format", run.rounding.format, given.rounding.format);
  compare("redraw_every", run.rounding.redraw_every,
          given.rounding.redraw_every);
  for (std::string& difference : Differences(run.manifest, given.manifest)) {
    found.push_back(std::move(difference));
  }
  if (found.empty()) return absl::OkStatus();
  return Refused(
      "this differs from the run's seed, mode and manifest: {}. Use another "
      "run, or start this one afresh (--afresh, or afresh=True)",
      JoinSome(found, "; "));
}

absl::StatusOr<std::vector<std::vector<PlacedShard>>> PlaceShards(
    std::span<const Declaration> ranks, const Manifest& manifest) {
  std::vector<std::vector<PlacedShard>> placed(ranks.size());
  std::vector<std::vector<ShardId>> of_tensor(manifest.tensors().size());
  for (uint32_t rank = 0; rank < ranks.size(); ++rank) {
    for (const Shard& shard : ranks[rank].layout->shards) {
      const ShardId id = {rank, static_cast<uint32_t>(placed[rank].size())};
      const std::optional<size_t> tensor =
          manifest.Find(WithoutWrappers(shard.name));
      if (!tensor) return Internal("{} has no tensor", Quoted(shard.name));
      placed[rank].push_back({*tensor, id});
      of_tensor[*tensor].push_back(id);
    }
  }
  for (size_t t = 0; t < of_tensor.size(); ++t) {
    const Tensor& tensor = manifest.tensors()[t];
    if (tensor.is_scale()) continue;
    const std::vector<ShardId>& ids = of_tensor[t];
    std::vector<HeldRegion> regions;
    regions.reserve(ids.size());
    for (ShardId id : ids) {
      regions.push_back(
          {id.rank, &ranks[id.rank].layout->shards[id.shard].region});
    }
    const auto originals = CheckTiling(tensor.shape, regions);
    if (!originals.ok()) {
      return WithContext("tensor " + Quoted(tensor.name), originals.status());
    }
    for (size_t i = 0; i < ids.size(); ++i) {
      placed[ids[i].rank][ids[i].shard].original = ids[(*originals)[i]];
    }
  }
  return placed;
}

std::vector<std::string> Warnings(const Definition& definition) {
  const std::vector<Tensor>& tensors = definition.manifest.tensors();
  std::vector<std::string> warnings;
  for (const std::string& pattern : definition.keep) {
    if (std::none_of(tensors.begin(), tensors.end(),
                     [&](auto& tensor) { return Matches(pattern, tensor); })) {
      warnings.push_back(fmt::format("the keep pattern {} matches no tensor",
                                     Quoted(pattern)));
    }
  }
  if (std::none_of(tensors.begin(), tensors.end(), [](auto& tensor) {
        return tensor.dtype == Dtype::kFloat32;
      })) {
    warnings.emplace_back(
        "no tensor is float32, so nothing is rounded: all travel byte for "
        "byte");
  }
  return warnings;
}

// The canonical name keys the rounding, so a misspelt tie changes the bits.
void WarnOfRenaming(std::span<const Declaration> ranks,
                    const Manifest& manifest,
                    std::vector<std::string>& warnings) {
  std::set<std::string> sent;
  for (const Declaration& rank : ranks) {
    for (const Shard& shard : rank.layout->shards) {
      sent.insert(WithoutWrappers(shard.name));
    }
  }
  for (const Tensor& tensor : manifest.tensors()) {
    if (sent.contains(tensor.name) || tensor.is_scale()) continue;
    warnings.push_back(fmt::format(
        "{} is rounded and exported as {}, the last of its tied names",
        JoinSome(tensor.aliases), Quoted(tensor.name)));
  }
}

}  // namespace

absl::Status CheckSettings(const Settings& settings) {
  if (settings.redraw_every == 0) {
    return Invalid("redraw_every must be 1 or more");
  }
  if (settings.keep) {
    RETURN_IF_ERROR(
        CheckCount(settings.keep->size(), "keep patterns", kMaxKeepPatterns));
    for (const std::string& pattern : *settings.keep) {
      RETURN_IF_ERROR(CheckName("keep pattern", pattern));
    }
  }
  RETURN_IF_ERROR(CheckCount(settings.quantize.size(), "quantize patterns",
                             kMaxKeepPatterns));
  for (const std::string& pattern : settings.quantize) {
    RETURN_IF_ERROR(CheckName("quantize pattern", pattern));
  }
  RETURN_IF_ERROR(CheckCount(settings.files.size(),
                             "config and tokenizer files", kMaxModelFiles));
  uint64_t bytes = 0;
  for (const auto& [name, content] : settings.files) {
    RETURN_IF_ERROR(
        CheckCount(name.size(), "bytes of a file's name", kMaxFileNameBytes));
    if (!IsModelFile(name)) {
      return Invalid("{} is not the name of a config, tokenizer or code file",
                     Quoted(name));
    }
    bytes += content.size();
  }
  if (bytes > kMaxModelFileBytes) {
    return Invalid(
        "the config and tokenizer files have {}, above the limit of {}",
        FormatBytes(bytes), FormatBytes(kMaxModelFileBytes));
  }
  return absl::OkStatus();
}

bool NeedsExponents(const Settings& settings) {
  return settings.format == Format::kFp8 &&
         !settings.quantize.contains(kNoOthers);
}

absl::StatusOr<ShardPlan> PlanShards(std::span<const Declaration> ranks,
                                     std::shared_ptr<const Definition> run) {
  Definition given;
  Ties ties;
  if (run != nullptr) {
    given = {run->rounding, run->keep, {}, run->files, run->layout};
    for (const Tensor& tensor : run->manifest.tensors()) {
      for (const auto& alias : tensor.aliases) ties.Add({tensor.name, alias});
    }
  }
  for (const Declaration& rank : ranks) {
    for (const Tie& tie : rank.layout->ties) ties.Add(tie);
  }
  RETURN_IF_ERROR(TakeSettings(ranks, given));
  ASSIGN_OR_RETURN(given.manifest,
                   MakeManifest(ranks, given.keep, given.rounding.mode, ties));
  RETURN_IF_ERROR(TakeExponents(ranks, run.get(), given));
  if (run != nullptr) RETURN_IF_ERROR(CheckSameRun(*run, given));
  if (!given.layout.empty())
    RETURN_IF_ERROR(SavedModel::Of(given.manifest, given.layout).status());

  ShardPlan plan;
  ASSIGN_OR_RETURN(plan.ranks, PlaceShards(ranks, given.manifest));
  plan.scale_digests = DigestsOfScales(given.manifest);
  plan.warnings = Warnings(given);
  if (run == nullptr) {
    WarnOfFp8Choice(ranks[0].settings->quantize, given, plan.warnings);
    WarnOfRenaming(ranks, given.manifest, plan.warnings);
  }
  // Other patterns with the same effect change nothing.
  if (run != nullptr) given.keep = run->keep;
  plan.definition = run != nullptr && *run == given
                        ? std::move(run)
                        : std::make_shared<const Definition>(std::move(given));
  return plan;
}

}  // namespace unstick
