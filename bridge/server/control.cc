#include "bridge/server/control.h"

#include <algorithm>
#include <utility>

#include "base/release.h"
#include "model/names.h"
#include "proto/convert.h"

namespace unstick::control {
namespace {

constexpr uint32_t kPage = 1000;

}  // namespace

v1::Sidecar Describe(const Sidecar& sidecar) {
  v1::Sidecar message;
  message.set_id(sidecar.id);
  message.set_ledger_id(sidecar.coordinator.ledger_id());
  message.set_release(kRelease);
  message.set_device(sidecar.device.Name());
  message.set_kernel(sidecar.device.KernelName());
  message.set_buffer_socket(sidecar.buffer_socket);
  message.set_memory_used(sidecar.store.BytesInUse());
  message.set_memory_budget(sidecar.store.budget());
  return message;
}

absl::Status GetRun(const Sidecar& sidecar, const v1::GetRunRequest& request,
                    v1::GetRunResponse& response) {
  ASSIGN_OR_RETURN(const std::string run, RunName(request.run()));
  ASSIGN_OR_RETURN(const RunRecord record, sidecar.coordinator.GetRun(run));
  *response.mutable_current() = record.current;
  *response.mutable_definition() = ToProto(*record.definition);
  return absl::OkStatus();
}

absl::Status ListVersions(const Sidecar& sidecar,
                          const v1::ListVersionsRequest& request,
                          v1::ListVersionsResponse& response) {
  ASSIGN_OR_RETURN(const std::string run, RunName(request.run()));
  std::optional<uint64_t> after;
  if (request.has_after()) after = request.after();
  const uint32_t limit =
      request.limit() == 0 ? kPage : std::min(request.limit(), kPage);
  ASSIGN_OR_RETURN(const std::vector<v1::Version> versions,
                   sidecar.coordinator.ListVersions(run, after, limit));
  response.mutable_versions()->Assign(versions.begin(), versions.end());
  return absl::OkStatus();
}

absl::Status WatchVersions(
    const Sidecar& sidecar, const v1::WatchVersionsRequest& request,
    const std::function<absl::Status(const v1::WatchVersionsResponse&)>& send,
    const Cancelled& cancelled) {
  ASSIGN_OR_RETURN(const std::string run, RunName(request.run()));
  Coordinator& coordinator = sidecar.coordinator;
  uint64_t after = request.after();
  if (const auto record = coordinator.GetRun(run);
      record.ok() && !request.has_after()) {
    after = record->current.number() - 1;
  }
  while (!cancelled()) {
    if (!coordinator.AwaitCommit(run, after, After(60), cancelled)) continue;
    ASSIGN_OR_RETURN(std::vector<v1::Version> versions,
                     coordinator.ListVersions(run, after, kPage));
    for (v1::Version& version : versions) {
      after = version.number();
      v1::WatchVersionsResponse response;
      *response.mutable_version() = std::move(version);
      RETURN_IF_ERROR(send(response));
    }
  }
  return absl::CancelledError("the watch was cancelled");
}

absl::Status GetStatus(const Sidecar& sidecar,
                       const v1::GetStatusRequest& request,
                       v1::GetStatusResponse& response) {
  ASSIGN_OR_RETURN(const std::vector<v1::RunStatus> runs,
                   sidecar.coordinator.Describe(request.run()));
  *response.mutable_sidecar() = Describe(sidecar);
  response.mutable_runs()->Assign(runs.begin(), runs.end());
  return absl::OkStatus();
}

}  // namespace unstick::control
