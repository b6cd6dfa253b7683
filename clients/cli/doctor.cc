// `unstick doctor` on a running bridge: the alarms that stand.
#include <algorithm>
#include <set>

#include "base/text.h"
#include "clients/cli/commands.h"
#include "clients/cli/console.h"
#include "clients/cli/stats_json.h"
#include "clients/cli/sticking_text.h"
#include "clients/cli/table.h"
#include "figures/named.h"
#include "figures/sticking.h"
#include "proto/sync_words.h"

namespace unstick::cli {
namespace {

// How far back to look for signs that a check has something to go on.
constexpr uint64_t kRecentVersions = 10;

std::string AlarmText(const char* label, const v1::Alarm& alarm) {
  std::string text = fmt::format("{} {}", label, AlarmName(alarm.kind()));
  if (!alarm.run().empty()) text += " in run " + Quoted(alarm.run());
  if (!alarm.subject().empty()) text += ", for " + Quoted(alarm.subject());
  text += '\n';
  for (const auto& [lead, words] : {std::pair("  seen   ", &alarm.seen()),
                                    std::pair("  cause  ", &alarm.cause()),
                                    std::pair("  fix    ", &alarm.fix())}) {
    if (!words->empty()) text += Wrapped(Printable(*words), lead);
  }
  return text + '\n';
}

std::string WeightsChecked(const v1::VersionStats& stats) {
  if (stats.model().weights() == 0) {
    return "not checked: no tensor is rounded or is bf16";
  }
  if (const uint64_t old = stats.version().rollback_of(); old > 0) {
    return fmt::format("not checked: it is a rollback to version {}", old);
  }
  if (stats.base_version() == 0) {
    return "not checked: there is no sample of the masters";
  }
  if (stats.base_version() == stats.version().number()) {
    return "not checked yet: there is no earlier version to compare with";
  }
  if (IsNoise(stats.model().update_delivered_stderr())) {
    return "too early to tell: the masters have moved too little";
  }
  return fmt::format("{} of {} compared with version {}",
                     Grouped(stats.model().sampled()),
                     Grouped(stats.model().weights()), stats.base_version());
}

std::string TrainerChecked(const v1::RunStatus& run) {
  std::string text = fmt::format(
      "last commit {} ago",
      FormatSeconds(std::max(
          0.0, SecondsBetween(run.current().commit_time(), TimestampNow()))));
  if (run.launches().empty()) return text + "; not connected";
  for (const v1::LaunchStatus& launch : run.launches()) {
    if (launch.waiting_for().empty()) continue;
    std::vector<std::string> ranks;
    for (const uint32_t rank : launch.waiting_for()) {
      ranks.push_back(fmt::format("rank {}", rank));
    }
    text +=
        fmt::format("; step {} waits for {}", launch.step(), JoinSome(ranks));
  }
  return text;
}

std::string SyncChecked(const v1::RunStatus& run) {
  // Ranks share a name, and an engine's workers have the engine's.
  std::set<std::string> subscribers;
  for (const v1::SubscriberStatus& one : run.subscribers()) {
    if (!one.left() && one.name() != kTrainerSubscriber)
      subscribers.insert(one.name());
  }
  for (const v1::EngineStatus& engine : run.engines()) {
    subscribers.erase(engine.spec().name());
  }
  if (subscribers.empty() && run.engines().empty()) {
    return "not checked: there is no subscriber or engine";
  }
  return fmt::format("{} and {}", Counted(subscribers.size(), "subscriber"),
                     Counted(run.engines_size(), "engine"));
}

std::string MismatchChecked(const v1::GetStatsResponse& recent) {
  std::string text = fmt::format(
      "not checked: no log-probabilities at lag 0 in the last {}",
      recent.versions_size() == 1 ? "version"
                                  : Counted(recent.versions_size(), "version"));
  for (const v1::VersionStats& stats : recent.versions()) {
    for (const v1::Mismatch& one : stats.mismatch()) {
      if (!one.has_lag() || one.lag() != 0 || one.tokens() == 0) continue;
      text =
          fmt::format("{} at lag 0 in version {}",
                      Counted(one.tokens(), "token"), stats.version().number());
    }
  }
  return text;
}

std::string Whereabouts(const v1::Version& version) {
  if (version.weights_held()) return "in memory";
  return version.on_disk() ? "on disk"
                           : "gone: nothing can load until the next commit";
}

// No alarm is good news only for what could be checked.
absl::StatusOr<std::string> Checked(Connection& connection,
                                    const v1::RunStatus& run) {
  if (!run.has_current()) {
    return fmt::format("\nRun {} has no version yet, so nothing was checked.\n",
                       Quoted(run.name()));
  }
  v1::GetStatsRequest request;
  request.set_run(run.name());
  request.set_newest(kRecentVersions);
  request.set_brief(true);
  ASSIGN_OR_RETURN(const auto recent, connection.GetStats(request));
  if (recent.versions().empty()) return Internal("the run has no figures");
  const v1::VersionStats& newest = *recent.versions().rbegin();
  ASSIGN_OR_RETURN(const auto last, connection.ListVersions(run.name(), 1));
  if (last.empty()) return Internal("the run has no versions");
  return fmt::format("\nLooked at run {}, version {} (step {}):\n",
                     Quoted(run.name()), newest.version().number(),
                     newest.version().step()) +
         Table({{"trainer", TrainerChecked(run)},
                {"served", Whereabouts(last.back())},
                {"weights", WeightsChecked(newest)},
                {"sync", SyncChecked(run)},
                {"mismatch", MismatchChecked(recent)}});
}

absl::StatusOr<std::string> DoctorText(Connection& connection,
                                       const std::string& only_run,
                                       const v1::GetAlarmsResponse& found) {
  std::string text;
  for (const auto& alarm : found.alarms()) text += AlarmText("ALARM", alarm);
  for (const auto& note : found.notes()) text += AlarmText("NOTE", note);
  const std::string notes =
      found.notes().empty() ? ""
                            : ", and " + Counted(found.notes_size(), "note");
  if (!found.alarms().empty()) {
    return text + Counted(found.alarms_size(), "alarm") + notes + ".\n";
  }

  ASSIGN_OR_RETURN(const auto status, connection.GetStatus(only_run));
  if (std::none_of(status.runs().begin(), status.runs().end(),
                   [](const auto& run) { return run.has_current(); })) {
    return text + "Nothing to check: no run has a version yet.\n";
  }
  text += "No alarms" + notes + ".\n";
  for (const v1::RunStatus& run : status.runs()) {
    ASSIGN_OR_RETURN(const std::string checked, Checked(connection, run));
    text += checked;
  }
  return text;
}

absl::StatusOr<int> ExplainAlarms(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto connection,
                   Connection::Open(ConnectOptionsOf(arguments)));
  ASSIGN_OR_RETURN(const auto found, connection->GetAlarms(arguments.run));
  ASSIGN_OR_RETURN(const std::string text,
                   arguments.json
                       ? AlarmsJson(found)
                       : DoctorText(*connection, arguments.run, found));
  RETURN_IF_ERROR(Print(text));
  return found.alarms().empty() ? 0 : kAlarmExitCode;
}

}  // namespace

absl::StatusOr<int> Doctor(const Arguments& arguments) {
  if (arguments.examine_gpus) return ExamineGpus(arguments);
  if (arguments.checkpoint.empty()) return ExplainAlarms(arguments);
  RETURN_IF_ERROR(arguments.later_checkpoint.empty()
                      ? ForecastCheckpoint(arguments)
                      : CompareCheckpoints(arguments));
  return 0;
}

}  // namespace unstick::cli
