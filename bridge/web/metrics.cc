#include "bridge/web/metrics.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "base/release.h"
#include "figures/named.h"

namespace unstick::web {
namespace {

constexpr size_t kMostSubscribers = 64;  // Of each run.
constexpr size_t kMostSidecars = 512;
constexpr int64_t kLargestLag = 15;

using Labels = std::vector<prometheus::ClientMetric::Label>;

Labels With(Labels labels, std::string name, std::string value) {
  labels.push_back({std::move(name), std::move(value)});
  return labels;
}

double SecondsOf(const google::protobuf::Timestamp& time) {
  return static_cast<double>(time.seconds()) + time.nanos() * 1e-9;
}

class Families {
 public:
  // A name that ends in _total is a counter's, and any other a gauge's.
  template <typename Number>
  void Add(const std::string& name, std::string_view help, const Labels& labels,
           Number value) {
    prometheus::MetricFamily& family = families_[name];
    family.name = "unstick_" + name;
    family.help = help;
    family.type = name.ends_with("_total") ? prometheus::MetricType::Counter
                                           : prometheus::MetricType::Gauge;
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    metric.label = labels;
    metric.gauge.value = metric.counter.value = static_cast<double>(value);
  }

  std::string Text() && {
    std::vector<prometheus::MetricFamily> all;
    all.reserve(families_.size());
    for (auto& [name, family] : families_) all.push_back(std::move(family));
    return prometheus::TextSerializer().Serialize(all);
  }

 private:
  std::map<std::string, prometheus::MetricFamily> families_;
};

// An engine, or all the ranks that share a name, at their worst.
struct Holder {
  uint64_t version = std::numeric_limits<uint64_t>::max();
  bool read_back = true;
  uint64_t ranks_connected = 0;
  std::optional<double> last_seen;
  std::optional<v1::Lag> lag;

  template <typename Status>
  void Include(const Status& status, uint64_t held, bool connected) {
    version = std::min(version, held);
    read_back &=
        held > 0 && status.verification() == v1::VERIFICATION_READ_BACK;
    ranks_connected += connected ? 1 : 0;
    if (status.has_last_seen()) {
      const double seen = SecondsOf(status.last_seen());
      last_seen = std::min(last_seen.value_or(seen), seen);
    }
    if (status.has_lag() && (!lag || status.lag().versions() > lag->versions()))
      lag = status.lag();
  }
};

// By kind and name, so engines come first.
using Holders = std::map<std::pair<std::string, std::string>, Holder>;

Holders HoldersOf(const v1::RunStatus& run) {
  Holders holders;
  for (const v1::EngineStatus& engine : run.engines()) {
    holders[{"engine", engine.spec().name()}].Include(
        engine, engine.serving(),
        engine.state() != v1::ENGINE_STATE_UNREACHABLE);
  }
  for (const v1::SubscriberStatus& rank : run.subscribers()) {
    if (rank.left()) continue;
    holders[{"subscriber", rank.name()}].Include(rank, rank.held(),
                                                 rank.connected());
  }
  return holders;
}

void AddHolder(const Holder& holder, const Labels& labels, Families& out) {
  out.Add("subscriber_version",
          "The oldest version that its ranks hold, or 0 if one holds none.",
          labels, holder.version);
  out.Add("subscriber_read_back",
          "1 if all its ranks were verified by read-back.", labels,
          holder.read_back);
  out.Add("subscriber_connected",
          "Its ranks that are connected. For an engine, 1 if it answers.",
          labels, holder.ranks_connected);
  if (holder.last_seen) {
    out.Add("subscriber_last_seen_timestamp_seconds",
            "When its most silent rank was last heard from.", labels,
            *holder.last_seen);
  }
  if (!holder.lag) return;
  out.Add("subscriber_lag_versions",
          "Versions that its slowest rank is behind.", labels,
          holder.lag->versions());
  out.Add("subscriber_lag_steps", "Steps that its slowest rank is behind.",
          labels, holder.lag->steps());
  out.Add("subscriber_lag_seconds", "For how long that rank has been behind.",
          labels, holder.lag->seconds());
}

// Returns how many were left out.
size_t AddHolders(const v1::RunStatus& run, const Labels& labels,
                  Families& out) {
  const Holders holders = HoldersOf(run);
  size_t added = 0;
  uint64_t largest_lag = 0;
  for (const auto& [key, holder] : holders) {
    if (holder.lag) largest_lag = std::max(largest_lag, holder.lag->versions());
    if (added == kMostSubscribers) continue;
    ++added;
    AddHolder(holder, With(With(labels, "kind", key.first), "name", key.second),
              out);
  }
  out.Add("subscribers", "Subscribers and engines, also those left out.",
          labels, holders.size());
  out.Add("largest_lag_versions", "The largest lag among them, in versions.",
          labels, largest_lag);
  return holders.size() - added;
}

void AddProgress(const v1::RunStatus& run, const Labels& labels,
                 Families& out) {
  int connected = 0;
  int awaited = 0;
  for (const v1::LaunchStatus& launch : run.launches()) {
    connected += launch.connected_size();
    awaited += launch.waiting_for_size();
  }
  out.Add("publishers_connected", "Publishing ranks that are connected.",
          labels, connected);
  out.Add("publishers_awaited", "Ranks that a step is waiting for.", labels,
          awaited);
  const v1::Version& current = run.current();
  out.Add("version", "The current version, or 0.", labels, current.number());
  if (!run.has_current()) return;
  out.Add("step", "The current version's step.", labels, current.step());
  out.Add("commit_timestamp_seconds", "When it was committed.", labels,
          SecondsOf(current.commit_time()));
  out.Add("version_bytes", "The current version's size as served.", labels,
          current.bytes());
  out.Add("weights_held", "1 if the current version can be loaded.", labels,
          current.weights_held());
}

void AddFigures(const std::string& group,
                const google::protobuf::Message& message, const Labels& labels,
                Families& out) {
  for (const Figure& figure : FiguresOf(message)) {
    if (!figure.value || figure.name == "lag") continue;
    out.Add(group + "_" + figure.name,
            fmt::format("The {} figure {} of docs/statistics.md.", group,
                        figure.name),
            labels, *figure.value);
  }
}

void AddStages(const v1::GetStatsResponse& recent, const Labels& labels,
               Families& out) {
  v1::Stages newest;
  for (const v1::VersionStats& version : recent.versions()) {
    newest.MergeFrom(version.stages());
    if (version.stages().has_waited()) {
      newest.set_waited_for(version.stages().waited_for());
    }
  }
  if (newest.has_waited()) {
    out.Add("waited_for_info",
            "Always 1. Whom the trainer waited for, in the stage `waited`.",
            With(labels, "who", newest.waited_for()), 1);
  }
  for (const Figure& stage : FiguresOf(newest)) {
    if (!stage.value) continue;
    out.Add("stage_seconds",
            "Time in a stage, for the newest version that has been through it.",
            With(labels, "stage", stage.name), *stage.value);
  }
}

// Returns how many lags were left out.
size_t AddMismatch(const v1::GetStatsResponse& recent, const Labels& labels,
                   Families& out) {
  std::map<std::string, std::pair<uint64_t, const v1::Mismatch*>> newest;
  std::set<int64_t> left_out;
  for (const v1::VersionStats& version : recent.versions()) {
    for (const v1::Mismatch& one : version.mismatch()) {
      if (one.lag() < 0 || one.lag() > kLargestLag) {
        left_out.insert(one.lag());
        continue;
      }
      newest[one.has_lag() ? std::to_string(one.lag()) : "unknown"] = {
          version.version().number(), &one};
    }
  }
  for (const auto& [lag, found] : newest) {
    const Labels of_lag = With(labels, "lag", lag);
    out.Add("mismatch_version", "The version that this lag's figures are of.",
            of_lag, found.first);
    AddFigures("mismatch", *found.second, of_lag, out);
  }
  return left_out.size();
}

bool IsOfAServer(v1::AlarmKind kind) {
  return kind == v1::ALARM_KIND_SIDECAR_LOST ||
         kind == v1::ALARM_KIND_CANNOT_SERVE ||
         kind == v1::ALARM_KIND_DISK_FAILING;
}

// Each kind has a series even at 0, so that a rule can tell none from no data.
// An empty `run` gives the kinds that are of none.
void AddAlarms(const v1::GetAlarmsResponse& all, const std::string& run,
               const Labels& labels, Families& out) {
  for (int number = 1; number <= v1::AlarmKind_MAX; ++number) {
    const auto kind = static_cast<v1::AlarmKind>(number);
    const auto matches = [&](const v1::Alarm& alarm) {
      return alarm.kind() == kind && alarm.run() == run;
    };
    if (run.empty() != IsOfAServer(kind) &&
        std::ranges::none_of(all.alarms(), matches))
      continue;
    const Labels of_kind = With(labels, "kind", AlarmName(kind));
    out.Add("alarms", "Alarms that stand.", of_kind,
            std::ranges::count_if(all.alarms(), matches));
    out.Add("notes", "Notes that stand.", of_kind,
            std::ranges::count_if(all.notes(), matches));
  }
}

void AddSidecar(const v1::MemberStatus& member, Families& out) {
  const v1::Sidecar& sidecar = member.sidecar();
  const Labels labels = {{"sidecar", sidecar.name()}};
  out.Add("sidecar_up", "1 for a member, and 0 for one that is lost.", labels,
          member.lost().empty());
  if (!member.lost().empty()) return;
  out.Add("sidecar_memory_used_bytes", "In weight buffers.", labels,
          sidecar.memory_used());
  out.Add("sidecar_memory_budget_bytes", "The most that runs may reserve.",
          labels, sidecar.memory_budget());
  out.Add("sidecar_staging_bytes", "In rings and buckets.", labels,
          sidecar.staging_used());
  out.Add("sidecar_gpu_bytes", "Buffers and staging that are on the GPU.",
          labels, sidecar.gpu_used());
  out.Add("sidecar_sent_bytes_total", "Weights sent to other sidecars.", labels,
          member.bytes_sent());
  out.Add("sidecar_received_bytes_total",
          "Weights received from other sidecars.", labels,
          member.bytes_received());
  out.Add("sidecar_disk_failing",
          "1 while it cannot write a version to its --weights-dir.", labels,
          !member.disk_failure().empty());
}

}  // namespace

std::string MetricsText(const Snapshot& snapshot) {
  Families out;
  out.Add("build_info", "Always 1.", {{"release", std::string(kRelease)}}, 1);
  out.Add("alarms_standing", "Alarms of all runs, also those left out.", {},
          snapshot.alarms.alarms_size());
  AddAlarms(snapshot.alarms, "", {}, out);

  size_t subscribers_left_out = 0;
  size_t lags_left_out = 0;
  for (const auto& [status, recent] : snapshot.runs) {
    const Labels labels = {{"run", status.name()}};
    AddProgress(status, labels, out);
    AddAlarms(snapshot.alarms, status.name(), labels, out);
    subscribers_left_out += AddHolders(status, labels, out);
    if (recent.versions().empty()) continue;
    AddFigures("model", recent.versions().rbegin()->model(), labels, out);
    AddStages(recent, labels, out);
    lags_left_out += AddMismatch(recent, labels, out);
  }
  const size_t sidecars = std::min(snapshot.members.size(), kMostSidecars);
  for (size_t i = 0; i < sidecars; ++i) AddSidecar(snapshot.members[i], out);

  for (const auto& [what, count] :
       {std::pair("runs", snapshot.runs_left_out),
        {"subscribers", subscribers_left_out},
        {"lags", lags_left_out},
        {"sidecars", snapshot.members.size() - sidecars}}) {
    out.Add("metrics_left_out", "How many have no series, because of a limit.",
            {{"what", what}}, count);
  }
  return std::move(out).Text();
}

}  // namespace unstick::web
