#include "bridge/engines/adapter_base.h"

#include <absl/numeric/int128.h>
#include <absl/strings/numbers.h>

#include <map>
#include <set>
#include <utility>

#include "base/text.h"
#include "checkpoint/json.h"

namespace unstick {
namespace {

constexpr char kBaseFile[] = "unstick_base.json";

// What all the ranks have of one tensor.
struct BaseTensor {
  // The digests of each slice, by its first element and its count. Replicas
  // that agree give one.
  std::map<std::pair<uint64_t, uint64_t>, std::set<absl::uint128>> slices;
  bool opaque = false;  // Some of it is quantized, or otherwise transformed.
  bool rearranged = false;  // Its elements may have been moved since loading.
};

struct EngineBase {
  std::map<std::string, BaseTensor> tensors;
  std::set<std::string> extra_parameters;
};

enum class Likeness : uint8_t { kSame, kDifferent, kUnknown };

uint64_t WholeOf(const Json& number) {
  return number.is_number_unsigned() ? number.get<uint64_t>() : 0;
}

std::optional<absl::uint128> DigestOf(const std::string& hex) {
  absl::uint128 digest = 0;
  if (!absl::SimpleHexAtoi(hex, &digest)) return std::nullopt;
  return digest;
}

EngineBase GatherBase(const Reports& reports) {
  EngineBase base;
  for (const auto& [rank, report] : reports) {
    for (const v1::BaseSlice& slice : report.base()) {
      if (!slice.extra_parameter().empty()) {
        base.extra_parameters.insert(slice.extra_parameter());
        continue;
      }
      BaseTensor& tensor = base.tensors[slice.tensor()];
      tensor.rearranged |= slice.rearranged();
      if (const auto digest = DigestOf(slice.digest())) {
        tensor.slices[{slice.first(), slice.count()}].insert(*digest);
      } else {
        tensor.opaque = true;
      }
    }
  }
  return base;
}

// The digests of slices add up to that of the whole.
Likeness CompareTensor(const BaseTensor& held, const Json& trainers) {
  uint64_t elements = 1;
  for (const Json& extent : At(trainers, "/shape")) elements *= WholeOf(extent);
  uint64_t covered = 0;
  absl::uint128 sum = 0;
  bool replicas_agree = true;
  for (const auto& [place, digests] : held.slices) {
    covered += place.second;
    sum += *digests.begin();
    replicas_agree &= digests.size() == 1;
  }
  if (held.opaque || covered > elements) return Likeness::kUnknown;
  if (replicas_agree && covered == elements &&
      DigestOf(TextAt(trainers, "/digest")) == sum)
    return Likeness::kSame;
  return held.rearranged ? Likeness::kUnknown : Likeness::kDifferent;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> JudgeBase(const Reports& reports,
                                                   const ModelFiles& files,
                                                   const v1::EngineSpec& spec) {
  const auto file = files.find(kBaseFile);
  if (file == files.end())
    return std::vector<std::string>{
        "the base, of which the run has no digests"};
  const Json record = ParseJson(file->second);
  const Json& tensors = At(record, "/tensors");
  if (At(record, "/format") != 1 || !tensors.is_object())
    return Refused("the run's {} is not in format 1", kBaseFile);

  EngineBase base = GatherBase(reports);
  std::set<std::string> compared;
  for (const auto& item : tensors.items()) compared.insert(item.key());
  EraseSkipped(spec, compared);
  EraseSkipped(spec, base.extra_parameters);
  std::vector<std::string> unknown;
  std::vector<std::string> problems;
  for (const auto& item : tensors.items()) {
    const std::string& name = item.key();
    const bool is_held = base.tensors.contains(name);
    const Likeness likeness =
        compared.contains(name)
            ? CompareTensor(base.tensors[name], item.value())
            : Likeness::kUnknown;
    if (likeness == Likeness::kUnknown) unknown.push_back("the base's " + name);
    if (likeness != Likeness::kDifferent) continue;
    problems.push_back(
        is_held
            ? fmt::format("tensor {} differs", Quoted(name))
            : fmt::format("it has no tensor {} of that shape", Quoted(name)));
  }
  if (At(record, "/quantized") == true) {
    unknown.emplace_back("the base's quantized tensors");
  } else {
    for (const std::string& name : base.extra_parameters)
      problems.push_back("the trainer has nothing for its " + Quoted(name));
  }
  if (problems.empty()) return unknown;
  return Refused(
      "its base is not the trainer's: {}. Start it from the checkpoint that "
      "the adapter is trained on, or --skip what may differ",
      JoinSome(problems, "; "));
}

}  // namespace unstick
