#include "bridge/engines/engine_server.h"

#include <re2/re2.h>

#include <nlohmann/json.hpp>
#include <utility>

namespace unstick {
namespace {

// Nothing is known of it but its reload route, which must switch by itself.
class OtherServer final : public EngineServer {
 public:
  OtherServer(const Http& http, bool reloads)
      : http_(http), reloads_(reloads) {}

  const Identity& identity() const override { return identity_; }

  absl::Status Offers(v1::EngineRoute route) const override {
    if (route == v1::ENGINE_ROUTE_FOLDER && reloads_) return absl::OkStatus();
    return Refused(
        "it is neither vLLM nor SGLang, so give --folder and --reload-path");
  }

  absl::StatusOr<EngineReading> Look() override {
    const absl::Status health = http_.Get("/health").status();
    if (!absl::IsNotFound(health)) RETURN_IF_ERROR(health);
    return EngineReading();
  }

  absl::Status Pause(v1::InFlight /*in_flight*/) override { return {}; }
  absl::Status DropCaches() override { return {}; }
  absl::Status Label(const std::string& /*label*/) override { return {}; }
  absl::Status Resume() override { return {}; }

  absl::StatusOr<std::vector<std::string>> Order(
      OrderKind /*kind*/, const std::string& /*order*/) override {
    return Offers(v1::ENGINE_ROUTE_PLUGIN);
  }
  bool TakesChecks() const override { return false; }
  absl::Status ReloadFrom(const std::string& /*folder*/) override {
    return Refused("its reload route is unknown, so give --reload-path");
  }
  absl::Status LoadAdapter(const std::string& /*name*/,
                           const std::string& source) override {
    return ReloadFrom(source);
  }

 private:
  const Http& http_;
  const bool reloads_;
  const Identity identity_ = {"other"};
};

}  // namespace

absl::StatusOr<std::unique_ptr<EngineServer>> DetectServer(
    const Http& http, const v1::EngineSpec& spec) {
  const absl::StatusOr<Json> models = http.Get("/v1/models");
  if (!absl::IsNotFound(models.status())) RETURN_IF_ERROR(models.status());
  const std::string owner =
      models.ok() ? TextAt(*models, "/data/0/owned_by") : "";
  if (owner == "vllm") return ConnectToVllm(http);
  if (owner == "sglang") return ConnectToSglang(http, spec);
  return std::make_unique<OtherServer>(http, !spec.reload_path().empty());
}

bool IsAtLeast(const std::string& release, int major, int minor) {
  std::pair<int, int> found;
  return RE2::PartialMatch(release, R"(^(\d+)\.(\d+))", &found.first,
                           &found.second) &&
         found >= std::pair(major, minor);
}

}  // namespace unstick
