#include "bridge/stats/sticking_alarms.h"

#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <string>

#include "base/text.h"

namespace unstick {
namespace {

constexpr double kStandardErrors = 4;
// With more of the weights moving, the optimizer is doing its work. Even Kahan
// sums in bf16 cannot move the very largest.
constexpr double kMostMoved = 1.0 / 3;

constexpr uint64_t kNewBaseVersions = 20;

constexpr char kUseFp32Masters[] =
    "Load the model in float32, so that the optimizer updates fp32 masters, "
    "and "
    "publish those. An optimizer with stochastic rounding or Kahan sums also "
    "works.";

v1::Alarm AlarmOf(v1::AlarmKind kind, std::string seen, std::string cause,
                  std::string fix) {
  v1::Alarm alarm;
  alarm.set_kind(kind);
  alarm.set_seen(std::move(seen));
  alarm.set_cause(std::move(cause));
  alarm.set_fix(std::move(fix));
  return alarm;
}

double ShareMoved(const v1::GridSigns& grid) {
  return static_cast<double>(grid.moved()) /
         static_cast<double>(std::max<uint64_t>(grid.sampled(), 1));
}

std::string Trained(const v1::GridSigns& grid) {
  return fmt::format(
      "The masters of {} being trained, such as {}, are all bf16 values, and "
      "{:.1f}% of them have moved.",
      Counted(grid.tensors(), "tensor"), Quoted(grid.example()),
      100 * ShareMoved(grid));
}

std::optional<v1::Alarm> MastersAreBf16(const v1::GridSigns& grid) {
  if (grid.still_from() == 0 || ShareMoved(grid) > kMostMoved) return {};
  return AlarmOf(
      v1::ALARM_KIND_MASTERS_BF16,
      fmt::format("{} Weights of {:.2g} and above stand still, while smaller "
                  "ones have drifted by more than a bf16 step of those.",
                  Trained(grid), grid.still_from()),
      "The optimizer updates bf16 weights, so an update under half a bf16 step "
      "is lost before Unstick sees it. No rounding can bring it back.",
      kUseFp32Masters);
}

std::optional<v1::Alarm> MastersMayBeBf16(const v1::GridSigns& grid) {
  if (ShareMoved(grid) > kMostMoved) return {};
  if (grid.tensors() > 0) {
    return AlarmOf(v1::ALARM_KIND_MASTERS_BF16, Trained(grid),
                   "The optimizer updates bf16 weights. It is not clear yet "
                   "whether it loses small updates.",
                   kUseFp32Masters);
  }
  if (!grid.all_on_grid()) return {};
  return AlarmOf(v1::ALARM_KIND_MASTERS_BF16, "Every master is a bf16 value.",
                 "That is normal for a bf16 checkpoint before its first "
                 "update. If it lasts, the masters are really bf16.",
                 "Look again after a few steps.");
}

std::optional<v1::Alarm> Frozen(std::span<const v1::TotalsRecord> latest,
                                const AlarmLimits& limits) {
  // The first version after a restart has nothing to be compared with.
  uint64_t still = 0;
  for (const v1::TotalsRecord& totals : latest) {
    if (still == limits.versions || totals.moved() ||
        totals.base_version() != latest[0].base_version()) {
      break;
    }
    still += totals.has_moved() ? 1 : 0;
  }
  if (still < limits.versions) return {};
  return AlarmOf(
      v1::ALARM_KIND_MASTERS_FROZEN,
      fmt::format("No master has been seen to move in the last {}.",
                  Counted(still, "version")),
      "The optimizer is not stepping, its learning rate or its gradients are "
      "zero, or what it trains is not what is published, as with adapters or a "
      "stale copy of the weights.",
      "Check the learning rate and the gradient norm, and publish the tensors "
      "that the optimizer updates. Merge adapters into them first.");
}

std::optional<v1::Alarm> Sticking(const v1::Version& current,
                                  std::span<const v1::TotalsRecord> latest,
                                  const AlarmLimits& limits) {
  const auto sticks = [&](const v1::TotalsRecord& totals) {
    const v1::Sticking& model = totals.model();
    return model.has_update_delivered() &&
           model.update_delivered() +
                   kStandardErrors * model.update_delivered_stderr() <
               limits.delivered;
  };
  if (latest.size() < limits.versions ||
      !std::ranges::all_of(latest.first(limits.versions), sticks)) {
    return {};
  }
  const v1::Sticking& model = latest[0].model();
  std::string cause =
      "The masters have moved by less than half a step of the served type, so "
      "rounding to the nearest value serves the old weights again.";
  std::string fix =
      "Start the run afresh in the stochastic mode, or use attach in place of "
      "observe.";
  if (current.mode() == v1::MODE_HELD ||
      current.mode() == v1::MODE_STOCHASTIC) {
    cause =
        "The weights keep their draws for so long that the masters have "
        "adapted to them.";
    fix = "Start the run afresh in the stochastic mode, with redraw_every 1.";
  }
  return AlarmOf(
      v1::ALARM_KIND_UPDATES_STICKING,
      fmt::format("The served weights show {:.0f}% (standard error {:.0f}%) of "
                  "the masters' change since version {}, and {:.1f}% of those "
                  "that should have moved are where they were.",
                  100 * model.update_delivered(),
                  100 * model.update_delivered_stderr(),
                  latest[0].base_version(), 100 * model.stuck()),
      std::move(cause), std::move(fix));
}

std::optional<v1::Alarm> Saturated(const v1::Version& current,
                                   const v1::TotalsRecord& totals) {
  const uint64_t count = current.counts().saturated();
  if (current.format() != v1::FORMAT_FP8 || count == 0) return {};
  const std::string& worst = totals.most_saturated();
  return AlarmOf(
      v1::ALARM_KIND_WEIGHTS_SATURATED,
      fmt::format("Version {} has {} clamped to the largest fp8 value{}.",
                  current.number(), Counted(count, "weight"),
                  worst.empty() ? "" : ", most of all in " + Quoted(worst)),
      "The run's first version fixed the exponents. Since then masters have "
      "more "
      "than doubled, as they do if they began at zero or training has "
      "diverged, "
      "or they are another model's. Their updates no longer reach the served "
      "weights.",
      "If training is sound, attach with format=\"fp8\" and afresh=True, which "
      "takes new exponents.");
}

}  // namespace

void AddNewBaseNote(const v1::Version& current, uint64_t base,
                    v1::GetAlarmsResponse& response) {
  if (current.number() >= base + kNewBaseVersions) return;
  v1::Alarm& note = *response.add_notes() = AlarmOf(
      v1::ALARM_KIND_NEW_BASE,
      fmt::format("The masters of version {} do not continue those before it, "
                  "so the figures now count from there.",
                  base),
      "Another job has used the same run name, or training has started over, "
      "or "
      "from another checkpoint.",
      "Nothing, if that was meant. Otherwise give each job a run of its own.");
  note.set_run(current.run());
}

void AddStickingAlarms(const v1::Version& current,
                       std::span<const v1::TotalsRecord> latest,
                       const AlarmLimits& limits,
                       v1::GetAlarmsResponse& response) {
  if (latest.empty()) return;
  const auto add = [&](std::optional<v1::Alarm> alarm, auto& list) {
    if (!alarm) return false;
    alarm->set_run(current.run());
    *list.Add() = *std::move(alarm);
    return true;
  };
  auto& alarms = *response.mutable_alarms();
  if (!add(MastersAreBf16(latest[0].grid()), alarms)) {
    add(MastersMayBeBf16(latest[0].grid()), *response.mutable_notes());
  }
  add(Frozen(latest, limits), alarms);
  add(Saturated(current, latest[0]), alarms);
  add(Sticking(current, latest, limits), alarms);
}

}  // namespace unstick
