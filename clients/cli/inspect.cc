// The commands that read the control plane: ping, status, versions and watch.
#include "base/text.h"
#include "clients/cli/commands.h"
#include "clients/cli/console.h"
#include "clients/cli/json_output.h"
#include "clients/cli/text_output.h"
#include "figures/named.h"

namespace unstick::cli {

namespace {

// Whom the trainer has last waited for, and what `doctor` notes of the run,
// which includes a wait that goes on.
absl::StatusOr<std::string> WaitLines(Connection& connection,
                                      const std::string& run,
                                      const v1::GetAlarmsResponse& alarms) {
  v1::GetStatsRequest request;
  request.set_run(run);
  request.set_newest(2);  // Its wait at the newest may be yet to end.
  request.set_brief(true);
  ASSIGN_OR_RETURN(const auto stats, connection.GetStats(request));
  std::string lines;
  for (const v1::VersionStats& one : stats.versions()) {
    if (one.stages().waited_for().empty()) continue;
    lines = fmt::format("  at version {}, the trainer waited {:.1f} s for {}\n",
                        one.version().number(), one.stages().waited(),
                        Printable(one.stages().waited_for()));
  }
  for (const v1::Alarm& note : alarms.notes()) {
    // The refusal has a line of its own.
    if (note.run() == run && note.kind() != v1::ALARM_KIND_STEPS_REFUSED)
      lines += "  note: " + Printable(note.seen()) + "\n";
  }
  return lines;
}

std::string AlarmsLine(const absl::StatusOr<v1::GetAlarmsResponse>& found) {
  if (!found.ok()) {
    return fmt::format("\nThe alarms cannot be shown: {}\n",
                       Printable(MessageOf(found.status())));
  }
  std::vector<std::string> names;
  names.reserve(found->alarms_size());
  for (const v1::Alarm& alarm : found->alarms())
    names.push_back(AlarmName(alarm.kind()));
  if (names.empty()) return "";
  return fmt::format("\n{} ({}): see `unstick doctor`.\n",
                     Counted(names.size(), "alarm"), JoinSome(names));
}

}  // namespace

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
  if (arguments.json) return Print(StatusJson(status));
  const auto found = connection->GetAlarms(arguments.run);
  const auto alarms = found.value_or(v1::GetAlarmsResponse());
  const auto waits = [&](const v1::RunStatus& run) -> std::string {
    if (run.launches().empty() || !run.has_current()) return "";
    const absl::StatusOr<std::string> lines =
        WaitLines(*connection, run.name(), alarms);
    return lines.value_or(fmt::format("  its waits cannot be shown: {}\n",
                                      Printable(MessageOf(lines.status()))));
  };
  return Print(StatusText(status, waits) + AlarmsLine(found));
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
