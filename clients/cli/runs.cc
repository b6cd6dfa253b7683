// The commands that end runs and keep versions: runs, pin, unpin and rollback.
#include "base/text.h"
#include "clients/cli/commands.h"
#include "clients/cli/console.h"
#include "clients/cli/json_output.h"
#include "clients/cli/text_output.h"

namespace unstick::cli {
namespace {

constexpr double kDiskSeconds = 120;

v1::VersionName VersionNameOf(const Arguments& arguments) {
  v1::VersionName name;
  name.set_run(arguments.run);
  name.set_number(arguments.version);
  return name;
}

absl::Status PrintOutcome(const Arguments& arguments, std::string_view done,
                          const v1::Version& version) {
  return Print(arguments.json
                   ? VersionJson(version)
                   : fmt::format("{} {}\n", done, DescribeVersion(version)));
}

}  // namespace

absl::Status ListRuns(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto connection, Connect(arguments, 10));
  ASSIGN_OR_RETURN(const auto runs, connection->ListRuns());
  return Print(arguments.json ? RunsJson(runs) : RunTable(runs));
}

absl::Status DeleteRun(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto connection, Connect(arguments, kDiskSeconds));
  ASSIGN_OR_RETURN(const v1::RunSummary run,
                   connection->DeleteRun(arguments.run));
  if (arguments.json) return Print(RunJson(run));
  return Print(fmt::format("deleted run {}, which had {}\n", Quoted(run.name()),
                           Counted(run.current().number(), "version")));
}

absl::Status Pin(const Arguments& arguments) {
  ASSIGN_OR_RETURN(
      const auto connection,
      Connect(arguments, arguments.timeout.value_or(kDiskSeconds)));
  ASSIGN_OR_RETURN(const auto pinned,
                   connection->Pin(VersionNameOf(arguments)));
  if (!pinned.lasting()) {
    PrintWarning(
        "it is pinned in memory alone, so a restart loses it: see "
        "--weights-dir");
  }
  return PrintOutcome(arguments, "pinned", pinned.version());
}

absl::Status Unpin(const Arguments& arguments) {
  ASSIGN_OR_RETURN(
      const auto connection,
      Connect(arguments, arguments.timeout.value_or(kDiskSeconds)));
  ASSIGN_OR_RETURN(const v1::Version version,
                   connection->Unpin(VersionNameOf(arguments)));
  return PrintOutcome(arguments, "unpinned", version);
}

absl::Status RollBack(const Arguments& arguments) {
  ASSIGN_OR_RETURN(
      const auto connection,
      Connect(arguments, arguments.timeout.value_or(kDiskSeconds)));
  ASSIGN_OR_RETURN(const auto done,
                   connection->RollBack(VersionNameOf(arguments)));
  if (done.has_publishers())
    PrintWarning("a trainer is connected, and its next step will replace it");
  return PrintOutcome(
      arguments,
      fmt::format("the bits of version {} are current, as", arguments.version),
      done.version());
}

}  // namespace unstick::cli
