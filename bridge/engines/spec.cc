#include "bridge/engines/spec.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "bridge/engines/name_map.h"
#include "model/names.h"

namespace unstick {
namespace {

constexpr size_t kLongestBody = 4096;
constexpr uint32_t kMostFolders = 1'000'000;
constexpr char kDefaultBody[] =
    R"({"model_path": "{path}", "weight_version": "{version}"})";

absl::Status CompleteFolder(v1::EngineSpec& spec) {
  if (spec.folder().empty()) {
    if (spec.route() != v1::ENGINE_ROUTE_FOLDER && spec.reload_path().empty() &&
        spec.reload_body().empty()) {
      return absl::OkStatus();
    }
    return Invalid("the folder route needs --folder");
  }
  if (spec.route() == v1::ENGINE_ROUTE_UNSPECIFIED) {
    spec.set_route(v1::ENGINE_ROUTE_FOLDER);
  }
  if (spec.route() != v1::ENGINE_ROUTE_FOLDER) {
    return Invalid("--folder goes only with the folder route");
  }
  RETURN_IF_ERROR(CheckName("--folder", spec.folder()));
  if (!spec.folder().starts_with('/')) {
    return Invalid("the folder {} is not an absolute path",
                   Quoted(spec.folder()));
  }
  if (!spec.rename().empty() || !spec.skip().empty()) {
    return Invalid(
        "a folder holds the run's own names, so the folder route takes no "
        "--rename or --skip");
  }
  if (spec.reload_path().empty()) {
    if (spec.reload_body().empty()) return absl::OkStatus();
    return Invalid("--reload-body needs --reload-path");
  }
  if (!IsRequestPath(spec.reload_path())) {
    return Invalid("--reload-path must be a path such as /reload, not {}",
                   Quoted(spec.reload_path()));
  }
  if (spec.reload_body().empty()) spec.set_reload_body(kDefaultBody);
  if (spec.reload_body().size() > kLongestBody ||
      !Json::accept(spec.reload_body())) {
    return Invalid("--reload-body must be JSON of up to {} bytes, not {}",
                   kLongestBody, Quoted(spec.reload_body()));
  }
  return absl::OkStatus();
}

absl::Status CompleteNumbers(v1::EngineSpec& spec) {
  if (!spec.has_keep_last()) spec.set_keep_last(2);
  if (!spec.has_verify_every_seconds()) spec.set_verify_every_seconds(60);
  if (!spec.has_timeout_seconds()) spec.set_timeout_seconds(120);
  if (!spec.has_serve_share()) spec.set_serve_share(0.75);
  if (std::isnan(spec.serve_share()) || spec.serve_share() < 0 ||
      spec.serve_share() >= 1) {
    return Invalid("--serve-share must be from 0 to below 1, not {}",
                   spec.serve_share());
  }
  if (spec.keep_last() == 0 || spec.keep_last() > kMostFolders) {
    return Invalid("--keep-last must be from 1 to {}", kMostFolders);
  }
  RETURN_IF_ERROR(CheckSeconds("--verify-every", spec.verify_every_seconds()));
  RETURN_IF_ERROR(CheckSeconds("--timeout", spec.timeout_seconds()));
  if (spec.timeout_seconds() == 0) return Invalid("--timeout must be above 0");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::EngineSpec> CompleteSpec(v1::EngineSpec spec) {
  ASSIGN_OR_RETURN(const Url url, ParseUrl(spec.url()));
  spec.set_url(url.ToString());
  if (spec.name().empty()) spec.set_name(url.address.ToString() + url.prefix);
  RETURN_IF_ERROR(CheckName("engine name", spec.name()));
  ASSIGN_OR_RETURN(*spec.mutable_run(), RunName(spec.run()));
  if (!v1::EngineRoute_IsValid(spec.route()) ||
      !v1::InFlight_IsValid(spec.in_flight())) {
    return Invalid("this release knows no such route or in-flight choice");
  }
  if (spec.in_flight() == v1::IN_FLIGHT_UNSPECIFIED) {
    spec.set_in_flight(v1::IN_FLIGHT_DRAIN);
  }
  if (!spec.in_turn().empty()) {
    RETURN_IF_ERROR(CheckName("--in-turn", spec.in_turn()));
  }
  if (!spec.sidecar().empty()) {
    RETURN_IF_ERROR(ParseAddress(spec.sidecar()).status());
  }
  if (!IsPrintable(spec.api_key())) {
    return Invalid(
        "the API key holds a line break or another control character");
  }
  RETURN_IF_ERROR(CheckNameRules(spec));
  RETURN_IF_ERROR(CompleteFolder(spec));
  RETURN_IF_ERROR(CompleteNumbers(spec));
  return spec;
}

absl::StatusOr<v1::EngineRoute> ChooseRoute(const v1::EngineSpec& spec,
                                            const EngineServer& server) {
  if (spec.route() != v1::ENGINE_ROUTE_UNSPECIFIED) {
    RETURN_IF_ERROR(server.Offers(spec.route()));
    return spec.route();
  }
  absl::Status plugin = server.Offers(v1::ENGINE_ROUTE_PLUGIN);
  if (plugin.ok()) return v1::ENGINE_ROUTE_PLUGIN;
  const absl::Status nccl = server.Offers(v1::ENGINE_ROUTE_NCCL);
  if (nccl.ok()) return v1::ENGINE_ROUTE_NCCL;
  if (plugin == nccl) return plugin;
  return Refused("{}. Or, as {}. Or give --folder", MessageOf(plugin),
                 MessageOf(nccl));
}

}  // namespace unstick
