#include "checkpoint/terms.h"

#include <absl/strings/str_replace.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "checkpoint/model_config.h"
#include "model/fp8.h"
#include "model/names.h"

namespace unstick {
namespace {

bool Keeps(const Patterns& keep, const Shard& shard) {
  return shard.dtype == Dtype::kFloat32 &&
         std::ranges::any_of(keep, [&](const std::string& pattern) {
           return MatchesGlob(pattern, WithoutWrappers(shard.name));
         });
}

void FollowRecord(const RoundingRecord& record, const Layout& layout,
                  const Asked& asked, Terms& terms) {
  std::vector<std::string> departures;
  const auto choose = [&](const char* flag, const auto& given, auto recorded) {
    if (given && *given != recorded) departures.emplace_back(flag);
    return given.value_or(recorded);
  };
  const Rounding& rounding = record.rounding;
  Settings& settings = terms.settings;
  terms.step = choose("--step", asked.step, record.step);
  settings.seed = choose("--seed", settings.seed, rounding.seed);
  settings.mode = choose("--mode", settings.mode, rounding.mode);
  settings.redraw_every =
      choose("--redraw-every", settings.redraw_every,
             settings.mode == rounding.mode ? rounding.redraw_every : 1);
  settings.format = choose("--format", settings.format, rounding.format);
  if (!settings.quantize.empty()) {
    departures.emplace_back("--quantize");
  } else if (settings.format == Format::kFp8) {
    settings.exponents = record.exponents;
    if (!record.exponents.empty()) settings.quantize = {kNoOthers};
  }
  Patterns keep = settings.keep.value_or(Patterns());
  if (std::ranges::any_of(layout.shards, [&](const Shard& shard) {
        return Keeps(keep, shard) && !Keeps(record.keep, shard);
      })) {
    departures.emplace_back("--keep");
  }
  keep.insert(record.keep.begin(), record.keep.end());
  settings.keep = std::move(keep);
  if (departures.empty()) return;
  terms.warnings.push_back(fmt::format(
      "{} has another {}, so these are not the bits that were served",
      kRoundingRecordFile, JoinSome(departures)));
}

std::string Literally(const std::string& name) {
  return absl::StrReplaceAll(
      name, {{"*", "\\*"}, {"?", "\\?"}, {"[", "\\["}, {"\\", "\\\\"}});
}

bool IsMostlyNarrow(const Checkpoint& checkpoint) {
  uint64_t narrow = 0;
  uint64_t wide = 0;
  for (const Shard& shard : checkpoint.layout().shards) {
    const Dtype dtype = checkpoint.StoredDtype(shard);
    if (dtype == Dtype::kFloat32) wide += ElementCount(shard.shape);
    if (SizeOf(dtype) <= 2 && dtype != Dtype::kBool)
      narrow += ElementCount(shard.shape);
  }
  return narrow > wide;
}

Patterns StoredInFloat32(const Checkpoint& checkpoint) {
  if (!checkpoint.is_widened()) return {"*"};
  Patterns names;
  for (const Shard& shard : checkpoint.layout().shards) {
    if (checkpoint.StoredDtype(shard) == Dtype::kFloat32)
      names.insert(Literally(WithoutWrappers(shard.name)));
  }
  return names;
}

// The tensors that the checkpoint has in fp8, or would have by its config.
Patterns QuantizedIn(const Checkpoint& checkpoint) {
  Patterns left_out;
  if (!checkpoint.IsBlockFp8()) {
    const std::vector<Shard>& shards = checkpoint.layout().shards;
    for (const std::string& module :
         QuantizationOf(checkpoint.files()).modules_left_out) {
      for (const std::string& glob :
           {Literally(module) + ".*", "*." + Literally(module) + ".*"}) {
        if (std::ranges::any_of(shards, [&](const Shard& shard) {
              return shard.name.find(module) != std::string::npos &&
                     MatchesGlob(glob, WithoutWrappers(shard.name));
            })) {
          left_out.insert("!" + glob);
        }
      }
    }
    return left_out;
  }
  Patterns named;
  bool all_are_usual = true;
  for (const Shard& shard : checkpoint.layout().shards) {
    const std::string name = WithoutWrappers(shard.name);
    const bool usual = IsQuantized(name, shard.shape.size(), false, {});
    if (checkpoint.StoredDtype(shard) == Dtype::kFloat8E4m3fn) {
      named.insert(Literally(name));
      all_are_usual &= usual;
    } else if (usual) {
      left_out.insert("!" + Literally(name));
    }
  }
  return all_are_usual ? left_out : named;
}

// The fp32 scales beside weights of 8 bits. There may be very many, so one
// pattern stands for all those of a kind where it can.
Patterns ScalesIn(const Layout& layout) {
  const auto leaf_at = [](const std::string& name) {
    return name.rfind('.') + 1;
  };
  std::set<std::string> quantized;
  for (const Shard& shard : layout.shards) {
    if (SizeOf(shard.dtype) == 1 && shard.dtype != Dtype::kBool)
      quantized.insert(shard.name.substr(0, leaf_at(shard.name)));
  }
  std::map<std::string, Patterns> of_kind;
  std::set<std::string> mixed_kinds;
  for (const Shard& shard : layout.shards) {
    const size_t at = leaf_at(shard.name);
    const std::string leaf = shard.name.substr(at);
    if (shard.dtype != Dtype::kFloat32 ||
        leaf.find("scale") == std::string::npos)
      continue;
    const bool is_scale = quantized.contains(shard.name.substr(0, at));
    if (is_scale) of_kind[leaf].insert(Literally(WithoutWrappers(shard.name)));
    if (!is_scale || at == 0) mixed_kinds.insert(leaf);
  }
  Patterns patterns;
  for (auto& [leaf, names] : of_kind) {
    patterns.merge(mixed_kinds.contains(leaf)
                       ? std::move(names)
                       : Patterns{"*." + Literally(leaf)});
  }
  return patterns;
}

void KeepWhatIsNoMaster(const Checkpoint& checkpoint, const Asked& asked,
                        Terms& terms) {
  const Layout& layout = checkpoint.layout();
  // PEFT may save a frozen embedding of 16 bits beside an adapter's masters.
  const bool narrow = checkpoint.is_folder() && !asked.all_are_masters &&
                      !IsAdapter(checkpoint.files()) &&
                      IsMostlyNarrow(checkpoint);
  Patterns found = narrow ? StoredInFloat32(checkpoint) : ScalesIn(layout);
  std::vector<std::string> names;
  for (const Shard& shard : layout.shards) {
    if (Keeps(found, shard)) names.push_back(Quoted(shard.name));
  }
  if (names.empty()) return;
  found.merge(terms.settings.keep.value_or(asked.inherited_keep));
  terms.settings.keep = std::move(found);
  terms.warnings.push_back(
      fmt::format("kept in float32, {}: {}",
                  narrow ? "since the weights already have 16 or 8 bits "
                           "(--masters rounds them)"
                         : "as the scales of quantized weights",
                  JoinSome(names)));
}

}  // namespace

bool IsNarrow(const Checkpoint& checkpoint) {
  return !checkpoint.record() &&
         (checkpoint.IsBlockFp8() || IsMostlyNarrow(checkpoint));
}

absl::Status WidenFor(std::optional<Format> format, Checkpoint& checkpoint) {
  if (format == Format::kFp8 && IsAdapter(checkpoint.files())) {
    return Invalid(
        "engines take no adapter in fp8: merge it into its base first");
  }
  if (!format || checkpoint.record()) return absl::OkStatus();
  if (const std::string method = QuantizationOf(checkpoint.files()).method;
      !method.empty() && method != "fp8") {
    return Invalid("it is quantized by {}, and only block fp8 can be converted",
                   Quoted(method));
  }
  if (format == Format::kFp8 ? IsNarrow(checkpoint) : checkpoint.IsBlockFp8())
    RETURN_IF_ERROR(checkpoint.WidenToMasters());
  for (const Shard& shard : checkpoint.layout().shards) {
    if (SizeOf(shard.dtype) > 1 || shard.shape.size() < 2 ||
        !(shard.name.ends_with(".weight") ||
          shard.dtype == Dtype::kFloat8E4m3fn))
      continue;
    return Invalid(
        "tensor {} is {} with no {}, and only block fp8 can be converted",
        Quoted(shard.name), DtypeName(shard.dtype),
        Quoted(shard.name + kScaleSuffix));
  }
  return absl::OkStatus();
}

Terms TermsFor(const Checkpoint& checkpoint, const Asked& asked) {
  Terms terms = {asked.settings, asked.step.value_or(0), checkpoint.warnings()};
  terms.settings.files = checkpoint.files();
  terms.settings.layout = checkpoint.saved_as();
  if (const std::optional<RoundingRecord>& record = checkpoint.record()) {
    FollowRecord(*record, checkpoint.layout(), asked, terms);
  } else {
    KeepWhatIsNoMaster(checkpoint, asked, terms);
    if (asked.settings.format == Format::kFp8 &&
        asked.settings.quantize.empty())
      terms.settings.quantize = QuantizedIn(checkpoint);
  }
  return terms;
}

}  // namespace unstick
