#include "bridge/web/routes.h"

#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <charconv>
#include <limits>

#include "base/text.h"
#include "bridge/stats/api.h"
#include "bridge/web/assets.h"
#include "bridge/web/history.h"
#include "bridge/web/metrics.h"
#include "bridge/web/snapshot.h"

namespace unstick::web {
namespace {

constexpr std::string_view kAssetsPath = "/assets/";

std::string_view TypeOf(std::string_view name) {
  if (name.ends_with(".html")) return "text/html; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (name.ends_with(".svg")) return "image/svg+xml";
  return "text/plain; charset=utf-8";
}

absl::StatusOr<Content> AssetNamed(std::string_view name) {
  for (const Asset& asset : Assets()) {
    if (asset.name == name)
      return Content{TypeOf(name), std::string(asset.bytes)};
  }
  return NotFound("the page has no file {}", Quoted(name));
}

absl::StatusOr<Content> AsJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  Content content = {"application/json", ""};
  const auto status = google::protobuf::util::MessageToJsonString(
      message, &content.body, options);
  if (!status.ok()) return Internal("cannot write JSON: {}", status.ToString());
  return content;
}

absl::Status CheckQuery(const Target& target,
                        std::initializer_list<std::string_view> known) {
  for (const auto& [name, value] : target.query) {
    if (std::ranges::find(known, name) == known.end())
      return Invalid("{} takes no parameter {}", target.path, Quoted(name));
    if (target.query.count(name) > 1)
      return Invalid("{} is given more than once", name);
  }
  return absl::OkStatus();
}

std::string Text(const Target& target, const std::string& name) {
  const auto found = target.query.find(name);
  return found == target.query.end() ? "" : found->second;
}

absl::StatusOr<uint64_t> Newest(const Target& target) {
  if (!target.query.contains("newest"))
    return std::numeric_limits<uint64_t>::max();
  const std::string text = Text(target, "newest");
  const char* end = text.data() + text.size();
  uint64_t count = 0;
  const auto parsed = std::from_chars(text.data(), end, count);
  if (parsed.ec == std::errc() && parsed.ptr == end && count > 0) return count;
  return Invalid("newest must be a whole number above 0, not {}", Quoted(text));
}

absl::StatusOr<Content> Page(CoordinatorChannel& /*channel*/,
                             const Target& /*target*/) {
  return AssetNamed("index.html");
}

absl::StatusOr<Content> PageFile(CoordinatorChannel& /*channel*/,
                                 const Target& target) {
  return AssetNamed(std::string_view(target.path).substr(kAssetsPath.size()));
}

absl::StatusOr<Content> Metrics(CoordinatorChannel& channel,
                                const Target& /*target*/) {
  ASSIGN_OR_RETURN(const Snapshot snapshot, TakeSnapshot(channel));
  return Content{"text/plain; version=0.0.4; charset=utf-8",
                 MetricsText(snapshot)};
}

absl::StatusOr<Content> Status(CoordinatorChannel& channel,
                               const Target& target) {
  RETURN_IF_ERROR(CheckQuery(target, {}));
  v1::GetStatusResponse response;
  RETURN_IF_ERROR(channel.GetStatus({}, response));
  return AsJson(response);
}

absl::StatusOr<Content> Alarms(CoordinatorChannel& channel,
                               const Target& target) {
  RETURN_IF_ERROR(CheckQuery(target, {}));
  v1::GetAlarmsResponse response;
  RETURN_IF_ERROR(channel.stats().GetAlarms({}, response));
  return AsJson(response);
}

absl::StatusOr<Content> Layers(CoordinatorChannel& channel,
                               const Target& target) {
  RETURN_IF_ERROR(CheckQuery(target, {"run"}));
  v1::GetStatsRequest request;
  request.set_run(Text(target, "run"));
  request.set_detail(v1::DETAIL_LAYERS);
  request.set_brief(true);
  v1::GetStatsResponse response;
  RETURN_IF_ERROR(channel.stats().GetStats(request, response));
  return AsJson(response);
}

absl::StatusOr<Content> History(CoordinatorChannel& channel,
                                const Target& target) {
  RETURN_IF_ERROR(CheckQuery(target, {"run", "newest"}));
  ASSIGN_OR_RETURN(const uint64_t newest, Newest(target));
  ASSIGN_OR_RETURN(const auto response,
                   ReadHistory(channel.stats(), Text(target, "run"), newest));
  return AsJson(response);
}

struct Route {
  std::string_view path;
  absl::StatusOr<Content> (*get)(CoordinatorChannel&, const Target&);
  bool is_prefix = false;
};

constexpr Route kRoutes[] = {
    {"/", Page},
    {kAssetsPath, PageFile, /*is_prefix=*/true},
    {"/metrics", Metrics},
    {"/api/status", Status},
    {"/api/alarms", Alarms},
    {"/api/layers", Layers},
    {"/api/history", History},
};

}  // namespace

absl::StatusOr<Content> Get(CoordinatorChannel& channel, const Target& target) {
  for (const Route& route : kRoutes) {
    if (route.is_prefix ? target.path.starts_with(route.path)
                        : target.path == route.path) {
      return route.get(channel, target);
    }
  }
  return NotFound("there is nothing at {}: try / or /metrics",
                  Quoted(target.path));
}

}  // namespace unstick::web
