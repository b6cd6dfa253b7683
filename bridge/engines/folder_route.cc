// The engine reloads each version from a folder. Nothing proves what it loaded.
#include <absl/strings/str_replace.h>
#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "bridge/engines/adapter.h"
#include "bridge/engines/route.h"
#include "bridge/engines/version_folders.h"

namespace unstick {
namespace {

// Inside the parsed strings, so that a path cannot change the body's shape.
void FillIn(Json& body, const std::string& path, const std::string& version) {
  if (body.is_string()) {
    body = absl::StrReplaceAll(body.get<std::string>(),
                               {{"{path}", path}, {"{version}", version}});
  } else if (body.is_structured()) {
    for (Json& part : body) FillIn(part, path, version);
  }
}

class FolderRoute final : public EngineRoute {
 public:
  explicit FolderRoute(const RouteContext& context)
      : context_(context), adapter_(context) {}

  absl::Status Prepare(const Update& update) override {
    const v1::EngineSpec& spec = context_.spec;
    if (NamesAdapter(update)) RETURN_IF_ERROR(adapter_.CheckFree());
    ASSIGN_OR_RETURN(folder_, WriteVersionFolder(spec.folder(), update.version,
                                                 spec.sidecar().empty()
                                                     ? context_.setting.address
                                                     : spec.sidecar(),
                                                 context_.cancelled));
    // Now, so that an engine that keeps failing does not fill the disk.
    Prune(update, spec.keep_last() + 1);
    return absl::OkStatus();
  }

  bool PrepareTakesACopy() const override { return true; }

  absl::StatusOr<Proof> Load(const Update& update) override {
    const v1::EngineSpec& spec = context_.spec;
    loaded_adapter_ = NamesAdapter(update);
    if (loaded_adapter_) {
      // A request that waits keeps the path that it came with, and vLLM reads
      // that again if it has evicted the adapter. So the path never changes.
      RETURN_IF_ERROR(PointLinkAt(adapter_.source(), folder_));
      RETURN_IF_ERROR(
          context_.server.LoadAdapter(spec.run(), adapter_.source()));
    } else if (spec.reload_path().empty()) {
      RETURN_IF_ERROR(context_.server.ReloadFrom(folder_.path));
    } else {
      Json body = Json::parse(spec.reload_body(), nullptr, false);
      FillIn(body, folder_.path, std::to_string(update.version.number()));
      RETURN_IF_ERROR(context_.http.Post(spec.reload_path(), body).status());
    }
    Prune(update, spec.keep_last());
    return Proof();
  }

  absl::Status Check(Depth /*depth*/) override {
    return loaded_adapter_ ? adapter_.CheckListed() : absl::OkStatus();
  }

 private:
  bool NamesAdapter(const Update& update) const {
    return IsAdapter(*update.shipment) && context_.spec.reload_path().empty();
  }

  // An old folder that stays is no reason to keep the engine paused.
  void Prune(const Update& update, uint32_t keep) const {
    const absl::Status status =
        PruneVersionFolders(context_.spec.folder(), update.version, keep);
    if (status.ok()) return;
    spdlog::warn("engine {}: {}", Quoted(context_.spec.name()),
                 MessageOf(status));
  }

  const RouteContext context_;
  const AdapterName adapter_;
  VersionFolder folder_;
  bool loaded_adapter_ = false;
};

}  // namespace

std::unique_ptr<EngineRoute> MakeFolderRoute(const RouteContext& context) {
  return std::make_unique<FolderRoute>(context);
}

}  // namespace unstick
