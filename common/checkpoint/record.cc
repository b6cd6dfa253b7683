#include "checkpoint/record.h"

#include <google/protobuf/util/json_util.h>

#include "base/file.h"
#include "checkpoint/json.h"
#include "model/limits.h"
#include "model/names.h"
#include "proto/convert.h"

namespace unstick {
namespace {

absl::StatusOr<RoundingRecord> ParseRecord(const std::string& text) {
  const nlohmann::json root = ParseJson(text);
  if (!root.is_object()) return Invalid("it is not a JSON object");
  if (!root.contains("format") || root["format"] != 1) {
    return Invalid(
        "it is not in format 1, so it needs a later release of Unstick");
  }
  v1::RoundingRecord in;
  const auto parsed =
      google::protobuf::util::JsonStringToMessage(root.dump(), &in);
  if (!parsed.ok()) return Invalid("{}", parsed.ToString());
  if (!in.has_seed() || !in.has_step() || in.mode() == v1::MODE_UNSPECIFIED ||
      !v1::Mode_IsValid(in.mode()) || in.samples().empty()) {
    return Invalid("it lacks the seed, the step, the mode or the samples");
  }
  RoundingRecord record = {
      .rounding = {in.seed(), static_cast<Mode>(in.mode()), in.redraw_every()},
      .step = in.step(),
      .keep = {in.keep().begin(), in.keep().end()},
      .layout = FromProto(in.layout())};
  for (const auto& one : in.exponents())
    record.exponents[one.first] = one.second;
  if (!record.exponents.empty()) record.rounding.format = Format::kFp8;
  for (const v1::Tie& tie : in.ties())
    record.ties.emplace_back(tie.names().begin(), tie.names().end());
  for (const v1::RoundingRecord::Sample& sample : in.samples()) {
    record.samples.push_back({sample.tensor(),
                              {sample.range().start(), sample.range().count()},
                              sample.digest()});
  }
  return record;
}

}  // namespace

bool HasRecord(const std::filesystem::path& folder) {
  std::error_code error;
  return std::filesystem::exists(folder / kRoundingRecordFile, error);
}

absl::StatusOr<std::optional<RoundingRecord>> ReadRecord(
    const std::filesystem::path& folder) {
  if (!HasRecord(folder)) return std::nullopt;
  const std::filesystem::path path = folder / kRoundingRecordFile;
  ASSIGN_OR_RETURN(const std::string text,
                   ReadWholeFile(path, kMaxModelFileBytes));
  absl::StatusOr<RoundingRecord> record = ParseRecord(text);
  RETURN_IF_ERROR(WithContext(path.native(), record.status()));
  return *std::move(record);
}

}  // namespace unstick
