// The commands that read the control plane: ping, status, versions and watch.
#include "clients/cli/commands.h"
#include "clients/cli/console.h"
#include "clients/cli/json_output.h"
#include "clients/cli/text_output.h"

namespace unstick::cli {

absl::Status Ping(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto connection, Connect(arguments, 10));
  const std::string& problem = connection->health_problem();
  if (!problem.empty() && !arguments.only_alive)
    return Unavailable("it answers, but cannot serve: {}", problem);
  const v1::Sidecar& sidecar = connection->sidecar();
  return Print(arguments.json ? SidecarJson(sidecar) : SidecarLine(sidecar));
}

absl::Status Status(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto connection, Connect(arguments, 10));
  ASSIGN_OR_RETURN(const auto status, connection->GetStatus(arguments.run));
  return Print(arguments.json ? StatusJson(status) : StatusText(status));
}

absl::Status Versions(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto connection, Connect(arguments, 10));
  auto versions = connection->ListVersions(arguments.run, arguments.last);
  // A misspelt run is an error, but a sidecar that is new is not.
  if (absl::IsNotFound(versions.status()) && arguments.run.empty()) {
    PrintWarning(MessageOf(versions.status()));
    versions = std::vector<v1::Version>();
  }
  RETURN_IF_ERROR(versions.status());
  if (arguments.json) return Print(VersionsJson(*versions));
  std::string text = VersionsHeading();
  for (const v1::Version& version : *versions) text += VersionRow(version);
  return Print(text);
}

absl::Status Watch(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto connection, Connect(arguments, 10));
  if (!arguments.json) RETURN_IF_ERROR(Print(VersionsHeading()));
  uint64_t seen = 0;
  absl::Status printed;
  RETURN_IF_ERROR(connection->WatchVersions(
      arguments.run, arguments.after, arguments.timeout,
      [&](const v1::Version& version) {
        printed =
            Print(arguments.json ? VersionJson(version) : VersionRow(version));
        return printed.ok() && ++seen != arguments.count;
      }));
  return printed;
}

}  // namespace unstick::cli
