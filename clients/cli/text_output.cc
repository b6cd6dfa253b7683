#include "clients/cli/text_output.h"

#include <google/protobuf/util/time_util.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/text.h"
#include "clients/cli/table.h"
#include "proto/convert.h"
#include "proto/engine_words.h"
#include "proto/sync_words.h"

namespace unstick::cli {
namespace {

constexpr char kVersionColumns[] =
    "{:>7}  {:>8}  {:>5}  {:<20}  {:>8}  {:>8}  {:<7}  {}\n";

std::string Share(bool known, uint64_t part, uint64_t whole) {
  if (!known || whole == 0) return "-";
  return fmt::format("{:.2f}%", 100.0 * static_cast<double>(part) /
                                    static_cast<double>(whole));
}

std::string Age(const v1::Version& version) {
  const double seconds = SecondsBetween(version.commit_time(), TimestampNow());
  return FormatSeconds(std::max(0.0, seconds)) + " ago";
}

const char* WhereWeightsAre(const v1::Version& version) {
  if (version.weights_held()) return "held";
  return version.on_disk() ? "disk" : "gone";
}

std::string CurrentLines(const v1::RunStatus& run) {
  const v1::Version& current = run.current();
  std::string text =
      fmt::format("version {}, committed {}", current.number(), Age(current));
  if (current.rollback_of() > 0)
    text += fmt::format(" as a rollback to version {}", current.rollback_of());
  if (!run.gave_way().empty()) {
    text += "\n  " + Printable(run.gave_way());
  } else if (!current.weights_held()) {
    text += ", whose weights are gone until they are published again";
  }
  return fmt::format("{}\n  {}\n", text, DescribeWeights(current));
}

std::string LaunchLine(const v1::LaunchStatus& launch) {
  std::string line =
      fmt::format("  publishers: {} of {} connected, epoch {}",
                  launch.connected_size(), launch.world_size(), launch.epoch());
  if (launch.has_step()) {
    Row ranks;
    for (uint32_t rank : launch.waiting_for()) {
      ranks.push_back(fmt::format("rank {}", rank));
    }
    line +=
        fmt::format("; step {} waits for {}", launch.step(), JoinSome(ranks));
  }
  return line + "\n";
}

// "3 versions behind (6 steps, 45 s)"
std::string Behind(const v1::Lag& lag) {
  return fmt::format("{} behind ({}, {})", Counted(lag.versions(), "version"),
                     Counted(lag.steps(), "step"),
                     FormatSeconds(lag.seconds()));
}

// Empty while heartbeats come as they should.
template <typename Status>
std::string Silence(const Status& status) {
  constexpr double kWorthSaying = 10;
  const double seconds = SecondsBetween(status.last_seen(), TimestampNow());
  if (!status.has_last_seen() || seconds < kWorthSaying) return "";
  return ", last heard from " + FormatSeconds(seconds) + " ago";
}

std::string ProgressOf(const v1::SubscriberStatus& one, uint64_t current) {
  if (one.loading() > 0) return fmt::format("loading {}", one.loading());
  if (!one.error().empty()) return "failed: " + Printable(one.error());
  if (one.held() == 0) return "nothing loaded";
  if (one.held() >= current) return "up to date";
  if (one.by_number()) return "holds the version that it asked for";
  return one.has_lag() ? Behind(one.lag())
                       : Counted(current - one.held(), "version") + " behind";
}

std::string StateOf(const v1::SubscriberStatus& one, uint64_t current) {
  std::string state = ProgressOf(one, current);
  if (one.left()) return "closed, " + state;
  if (!one.connected()) state = "disconnected, " + state;
  if (one.waiting()) state += ", waiting for a version";
  return one.heartbeats() ? state + Silence(one) : state;
}

std::string StateOf(const v1::EngineStatus& engine) {
  std::string state = StateName(engine.state());
  if (engine.lag().versions() > 0 &&
      engine.state() != v1::ENGINE_STATE_ASLEEP) {
    state += ", " + Behind(engine.lag());
    const double left = SecondsBetween(TimestampNow(), engine.spaced_until());
    if (engine.serving() > 0 && left > 0) {
      state += ", next update in " + FormatSeconds(std::ceil(left));
    }
  }
  return engine.state() == v1::ENGINE_STATE_UPDATING ? state
                                                     : state + Silence(engine);
}

std::string MemberTable(const v1::GetStatusResponse& status) {
  if (status.members().empty()) return "  no sidecars\n";
  std::vector<Row> rows = {{"SIDECAR", "DEVICE", "LINK", "WEIGHTS", "STAGING",
                            "SENT", "RECEIVED", "ADDRESS", "STATE"}};
  for (const v1::MemberStatus& member : status.members()) {
    const v1::Sidecar& sidecar = member.sidecar();
    const std::string alive = sidecar.released() ? "up, released" : "up";
    rows.push_back(
        {Printable(sidecar.name()), Printable(sidecar.device()),
         Printable(member.link() + (member.network().empty()
                                        ? ""
                                        : " over " + member.network())),
         FormatBytes(sidecar.memory_used()),
         FormatBytes(sidecar.staging_used()), FormatBytes(member.bytes_sent()),
         FormatBytes(member.bytes_received()),
         member.addresses().empty() ? "-" : Printable(member.addresses(0)),
         member.lost().empty() ? alive : "lost: " + Printable(member.lost())});
  }
  std::string text = Table(rows);
  if (!status.last_link_failure().empty()) {
    text += "  the links were last given up because " +
            Printable(status.last_link_failure()) + "\n";
  }
  return text;
}

// Ranks that have the same name and reason share a line.
std::string SliceNotes(const v1::RunStatus& run) {
  std::string notes;
  for (const v1::SubscriberStatus& one : run.subscribers()) {
    const bool staged = !one.slices_staged().empty();
    if (!one.connected() || (!staged && !one.slices_stored())) continue;
    const std::string note = fmt::format(
        "  {}: its slices {}\n",
        one.name().empty() ? "(unnamed)" : Printable(one.name()),
        staged ? "are fetched at each load: " + Printable(one.slices_staged())
               : "arrive at each commit");
    if (notes.find(note) == std::string::npos) notes += note;
  }
  return notes;
}

std::string SubscriberTable(const v1::RunStatus& run, bool with_sidecars) {
  if (run.subscribers().empty()) return "  no subscribers\n";
  std::vector<Row> rows = {{"SUBSCRIBER", "RANK", "HOLDS", "STEP", "VERIFIED",
                            "TENSORS", "TRANSPORT", "STATE"}};
  if (with_sidecars) rows[0].insert(rows[0].begin() + 2, "SIDECAR");
  for (const v1::SubscriberStatus& one : run.subscribers()) {
    const auto if_held = [&](const std::string& text) {
      return one.held() > 0 ? text : "-";
    };
    rows.push_back({one.name().empty() ? "(unnamed)" : Printable(one.name()),
                    fmt::format("{} of {}", one.rank(), one.world_size()),
                    if_held(std::to_string(one.held())),
                    if_held(std::to_string(one.held_step())),
                    VerificationName(one.verification()),
                    if_held(fmt::format("{} of {}", one.tensors(),
                                        run.current().tensors())),
                    TransportName(one.transport()),
                    StateOf(one, run.current().number())});
    if (with_sidecars)
      rows.back().insert(rows.back().begin() + 2, Printable(one.sidecar()));
  }
  return Table(rows) + SliceNotes(run);
}

}  // namespace

std::string DescribeWeights(const v1::Version& version) {
  std::string mode(ModeName(static_cast<Mode>(version.mode())));
  if (version.redraw_every() > 1) {
    mode += fmt::format(" every {} steps", version.redraw_every());
  }
  if (version.format() == v1::FORMAT_FP8) mode += " in fp8";
  return fmt::format("step {}, {}, seed {}: {}, {}, digest {}", version.step(),
                     mode, version.seed(), Counted(version.tensors(), "tensor"),
                     FormatBytes(version.bytes()), Printable(version.digest()));
}

std::string DescribeVersion(const v1::Version& version) {
  return fmt::format("version {} of run {} ({})", version.number(),
                     Quoted(version.run()), DescribeWeights(version));
}

std::string VersionsHeading() {
  return fmt::format(kVersionColumns, "VERSION", "STEP", "EPOCH", "COMMITTED",
                     "CHANGED", "ON GRID", "WEIGHTS", "DIGEST");
}

std::string VersionRow(const v1::Version& version) {
  google::protobuf::Timestamp time = version.commit_time();
  time.clear_nanos();
  const v1::Counts& counts = version.counts();
  std::string last = Printable(version.digest().substr(0, 16));
  if (version.pinned()) last += "  pinned";
  if (version.rollback_of() > 0)
    last += fmt::format("  rollback to {}", version.rollback_of());
  return fmt::format(
      kVersionColumns, version.number(), version.step(), version.epoch(),
      google::protobuf::util::TimeUtil::ToString(time),
      Share(counts.has_changed(), counts.changed(), counts.rounded()),
      Share(true, counts.on_grid(), counts.rounded()), WhereWeightsAre(version),
      last);
}

std::string RunTable(const std::vector<v1::RunSummary>& runs) {
  if (runs.empty()) return "No runs.\n";
  std::vector<Row> rows = {{"RUN", "VERSION", "COMMITTED", "IN MEMORY",
                            "PUBLISHERS", "SUBSCRIBERS", "ENGINES", "PINNED"}};
  for (const v1::RunSummary& run : runs) {
    const v1::Version& current = run.current();
    Row pinned;
    for (const uint64_t one : run.pinned())
      pinned.push_back(std::to_string(one));
    rows.push_back({Printable(run.name()),
                    run.has_current() ? std::to_string(current.number()) : "-",
                    run.has_current() ? Age(current) : "-",
                    current.weights_held() ? FormatBytes(current.bytes()) : "-",
                    std::to_string(run.publishers()),
                    std::to_string(run.subscribers()),
                    std::to_string(run.engines()),
                    pinned.empty() ? "-" : JoinSome(pinned)});
  }
  return Table(rows);
}

std::string DescribeServer(const v1::EngineStatus& engine) {
  if (engine.kind().empty()) return "-";
  std::string text = Printable(engine.kind());
  if (!engine.release().empty()) text += " " + Printable(engine.release());
  if (engine.ranks() > 0) text += ", " + Counted(engine.ranks(), "rank");
  return text;
}

std::string EngineTable(const std::vector<v1::EngineStatus>& engines) {
  std::vector<Row> rows = {
      {"ENGINE", "RUN", "SERVER", "ROUTE", "SERVES", "VERIFIED", "STATE"}};
  std::string notes;
  for (const v1::EngineStatus& engine : engines) {
    const std::string name = Printable(engine.spec().name());
    rows.push_back(
        {name, Printable(engine.spec().run()), DescribeServer(engine),
         RouteName(engine.route()),
         engine.serving() > 0 ? std::to_string(engine.serving()) : "-",
         VerificationName(engine.verification()), StateOf(engine)});
    if (!engine.received().empty()) {
      notes +=
          fmt::format("  {}: {} read back, and {} not, such as {}\n", name,
                      Counted(engine.tensors_read_back(), "tensor"),
                      engine.tensors_received(), Quoted(engine.received(0)));
    }
    if (!engine.quantizes().empty()) {
      notes += fmt::format(
          "  {}: quantizes for itself ({}), so it does not compute with the "
          "served weights; see `unstick doctor`\n",
          name, Printable(engine.quantizes()));
    }
    if (!engine.stale().empty())
      notes += fmt::format("  {}: {} is stale: no version updates it\n", name,
                           Printable(engine.stale()));
    if (!engine.error().empty()) {
      notes += fmt::format("  {}: {}\n", name, Printable(engine.error()));
    } else if (!engine.last_fault().empty()) {
      notes += fmt::format("  {}, earlier: {}\n", name,
                           Printable(engine.last_fault()));
    }
  }
  return Table(rows) + notes;
}

std::string SidecarLine(const v1::Sidecar& sidecar) {
  const std::string release = Printable(sidecar.release());
  if (sidecar.id().empty())
    return fmt::format("Unstick {}, a coordinator alone\n", release);
  std::string line = fmt::format(
      "Unstick {} on {} ({}), {} of {} in use", release,
      Printable(sidecar.device()), Printable(sidecar.kernel()),
      FormatBytes(sidecar.memory_used()), FormatBytes(sidecar.memory_budget()));
  if (!sidecar.gpu().empty()) {
    line += fmt::format(", {} of buffers on the GPU",
                        FormatBytes(sidecar.gpu_used()));
  }
  return line + (sidecar.released() ? ", released\n" : "\n");
}

std::string StatusText(
    const v1::GetStatusResponse& status,
    const std::function<std::string(const v1::RunStatus&)>& more) {
  const bool several =
      status.members_size() > 1 || status.sidecar().id().empty();
  std::string text = SidecarLine(status.sidecar());
  if (several) text += "\n" + MemberTable(status);
  for (const v1::MemberStatus& member : status.members()) {
    if (!member.lost().empty()) continue;
    if (const std::string& problem = member.sidecar().gpu_problem();
        !problem.empty()) {
      text +=
          fmt::format("  sidecar {} runs on the CPU, though it has a GPU: {}\n",
                      Quoted(member.sidecar().name()), Printable(problem));
    }
    if (member.disk_failure().empty()) continue;
    text += fmt::format("  sidecar {}: {}\n", Quoted(member.sidecar().name()),
                        Printable(member.disk_failure()));
  }
  if (status.runs().empty()) {
    text += "\nNo runs yet. Start one with `unstick push`.\n";
  }
  for (const v1::RunStatus& run : status.runs()) {
    text += fmt::format("\nrun {}: ", Quoted(run.name()));
    text += run.has_current() ? CurrentLines(run) : "no version yet\n";
    for (const auto& launch : run.launches()) text += LaunchLine(launch);
    text += more(run);
    if (!run.last_refusal().empty()) {
      text += "  " + Printable(run.last_refusal()) + "\n";
    }
    if (!run.engines().empty()) {
      text += EngineTable({run.engines().begin(), run.engines().end()});
      if (run.subscribers().empty()) continue;
    }
    text += SubscriberTable(run, several);
  }
  return text;
}

}  // namespace unstick::cli
