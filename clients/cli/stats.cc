// The command that prints a run's figures.
#include <algorithm>
#include <utility>

#include "clients/cli/commands.h"
#include "clients/cli/console.h"
#include "clients/cli/stats_json.h"
#include "clients/cli/stats_output.h"

namespace unstick::cli {
namespace {

absl::StatusOr<std::vector<v1::VersionStats>> AllPages(
    Connection& connection, v1::GetStatsRequest request) {
  std::vector<v1::VersionStats> versions;
  while (true) {
    ASSIGN_OR_RETURN(v1::GetStatsResponse page, connection.GetStats(request));
    for (v1::VersionStats& stats : *page.mutable_versions()) {
      versions.push_back(std::move(stats));
    }
    if (page.next() == 0) break;
    request.clear_newest();
    request.set_first(page.next());
    request.set_last(page.last());
  }
  if (versions.empty()) return NotFound("there is no such version");
  return versions;
}

}  // namespace

absl::Status Stats(const Arguments& arguments) {
  const bool range =
      arguments.from > 0 || arguments.to > 0 || arguments.last > 0;
  const v1::Detail detail = DetailOf(arguments);
  v1::GetStatsRequest request;
  request.set_run(arguments.run);
  request.set_first(range ? arguments.from : arguments.version);
  request.set_last(range ? arguments.to : arguments.version);
  request.set_newest(arguments.last);
  request.set_detail(detail);
  request.set_worst(
      static_cast<uint32_t>(std::min<uint64_t>(arguments.worst, UINT32_MAX)));
  request.set_brief(!arguments.json && (range || arguments.csv ||
                                        detail != v1::DETAIL_UNSPECIFIED));

  ASSIGN_OR_RETURN(const auto connection,
                   Connection::Open(ConnectOptionsOf(arguments)));
  ASSIGN_OR_RETURN(const auto versions, AllPages(*connection, request));
  if (arguments.json) {
    return Print(range ? RangeStatsJson(versions, detail)
                       : VersionStatsJson(versions[0], detail));
  }
  if (arguments.mismatch) return Print(MismatchCsv(versions));
  if (arguments.csv) {
    for (const std::string& gap : Gaps(versions)) PrintWarning(gap);
    return Print(StickingCsv(versions, detail));
  }
  return Print(range ? RangeStatsText(versions, detail)
                     : VersionStatsText(versions[0], detail));
}

}  // namespace unstick::cli
