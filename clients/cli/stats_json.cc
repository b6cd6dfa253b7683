#include "clients/cli/stats_json.h"

#include <google/protobuf/util/time_util.h>

#include <optional>
#include <utility>

#include "clients/cli/json.h"
#include "clients/cli/stats_output.h"
#include "figures/named.h"

namespace unstick::cli {
namespace {

Json Number(std::optional<double> value, bool whole = false) {
  constexpr double kLargestExact = 0x1p53;
  if (!value) return {};
  if (whole && *value <= kLargestExact) return static_cast<int64_t>(*value);
  return *value;
}

Json Numbers(const google::protobuf::Message& message) {
  Json json = Json::object();
  for (const Figure& figure : FiguresOf(message)) {
    json[figure.name] = Number(figure.value, figure.whole);
  }
  return json;
}

template <typename Items, typename Convert>
Json ListOf(const Items& items, const Convert& convert) {
  Json list = Json::array();
  for (const auto& item : items) list.push_back(convert(item));
  return list;
}

Json StickingJson(const v1::Sticking& figures) {
  Json json = Numbers(figures);
  json["update_size"] = ListOf(figures.update_size(), Numbers);
  json["binades"] = ListOf(figures.binades(), Numbers);
  return json;
}

Json MismatchJson(const v1::Mismatch& mismatch) {
  Json json = Numbers(mismatch);
  json["sequence_log_ratio"] = ListOf(mismatch.sequence_log_ratio(), Numbers);
  return json;
}

Json StagesJson(const v1::Stages& stages) {
  Json json = Numbers(stages);
  json["waited_for"] = OrNull(stages.has_waited(), stages.waited_for());
  return json;
}

Json PartJson(const v1::Part& part) {
  Json json = {{"name", part.name()}};
  json.update(StickingJson(part.sticking()));
  return json;
}

// Whichever was not asked for is null.
void SetParts(Json& json, v1::Detail detail, Json parts) {
  json["layers"] = nullptr;
  json["tensors"] = nullptr;
  if (detail == v1::DETAIL_UNSPECIFIED) return;
  json[detail == v1::DETAIL_LAYERS ? "layers" : "tensors"] = std::move(parts);
}

Json StatsJson(const v1::VersionStats& stats, v1::Detail detail) {
  const v1::Version& version = stats.version();
  const bool sampled = stats.base_version() > 0;
  Json json = {{"run", version.run()},
               {"version", version.number()},
               {"step", version.step()},
               {"digest", version.digest()},
               {"mode", ModeName(static_cast<Mode>(version.mode()))},
               {"bytes", version.bytes()},
               {"commit_time", google::protobuf::util::TimeUtil::ToString(
                                   version.commit_time())},
               {"base_version", OrNull(sampled, stats.base_version())},
               {"sample_every", OrNull(sampled, stats.sample_every())},
               {"model", StickingJson(stats.model())},
               {"stages", StagesJson(stats.stages())},
               {"mismatch", ListOf(stats.mismatch(), MismatchJson)},
               {"thinned", stats.thinned()}};
  SetParts(json, detail,
           stats.thinned() ? Json() : ListOf(PartsOf(stats, detail), PartJson));
  return json;
}

Json AlarmJson(const v1::Alarm& alarm) {
  return {{"name", AlarmName(alarm.kind())},
          {"run", OrNull(!alarm.run().empty(), alarm.run())},
          {"subject", OrNull(!alarm.subject().empty(), alarm.subject())},
          {"seen", alarm.seen()},
          {"cause", alarm.cause()},
          {"fix", alarm.fix()}};
}

Json QuantileJson(const UpdateOutlook::Quantile& quantile) {
  const UpdateAtWeight& at = quantile.at;
  return {{"percent", quantile.percent},     {"weight", at.weight},
          {"bf16_step", at.bf16_step},       {"too_small", at.too_small},
          {"steps", Number(at.steps, true)}, {"probability", at.probability}};
}

Json OutlookJson(const UpdateOutlook& outlook) {
  return {{"weights", outlook.weights},
          {"zeros", outlook.zeros},
          {"non_finite", outlook.non_finite},
          {"stuck", Number(outlook.stuck)},
          {"stuck_fp32", Number(outlook.stuck_fp32)},
          {"median_steps",
           outlook.median ? Number(outlook.median->steps, true) : Json()},
          {"probability", Number(outlook.probability)},
          {"quantiles", ListOf(outlook.quantiles, QuantileJson)}};
}

Json ForecastPartJson(const Forecast::Part& part) {
  Json json = {{"name", part.name}};
  json.update(OutlookJson(part.outlook));
  return json;
}

}  // namespace

std::string VersionStatsJson(const v1::VersionStats& stats, v1::Detail detail) {
  return Line(StatsJson(stats, detail));
}

// One version at a time, since a tree of a long run would be huge.
std::string RangeStatsJson(std::span<const v1::VersionStats> versions,
                           v1::Detail detail) {
  std::string text = "[";
  for (const v1::VersionStats& stats : versions) {
    if (text.size() > 1) text += ',';
    text += Dump(StatsJson(stats, detail));
  }
  return text + "]\n";
}

std::string AlarmsJson(const v1::GetAlarmsResponse& response) {
  return Line({{"alarms", ListOf(response.alarms(), AlarmJson)},
               {"notes", ListOf(response.notes(), AlarmJson)},
               {"runs", response.runs()}});
}

std::string ForecastJson(const Forecast& forecast) {
  const UpdateOutlook& fp8 = forecast.fp8;
  Json json = {
      {"lr", forecast.lr},
      {"model", OutlookJson(forecast.model)},
      {"fp8",
       {{"weights", fp8.weights},
        {"on_grid", forecast.starts_in_fp8},
        {"stuck", Number(fp8.stuck)},
        {"median_steps", fp8.median ? Number(fp8.median->steps, true) : Json()},
        {"probability", Number(fp8.probability)}}},
      {"left_out", forecast.left_out}};
  SetParts(json, forecast.detail, ListOf(forecast.parts, ForecastPartJson));
  return Line(json);
}

std::string ComparisonJson(const Comparison& comparison) {
  const Rounding& rounding = comparison.rounding;
  Json json = {{"mode", ModeName(rounding.mode)},
               {"seed", rounding.seed},
               {"redraw_every", rounding.redraw_every},
               {"before_step", comparison.options.before_step},
               {"after_step", comparison.options.after_step},
               {"masters", comparison.masters},
               {"model", StickingJson(comparison.model)},
               {"left_out", comparison.left_out}};
  SetParts(json, comparison.options.detail, ListOf(comparison.parts, PartJson));
  return Line(json);
}

}  // namespace unstick::cli
