#include "bridge/stats/waits.h"

#include "base/text.h"
#include "proto/sync_words.h"

namespace unstick {
namespace {

// A trainer that waits says so every second.
constexpr double kWaitLastsSeconds = 10;

}  // namespace

void Waits::DropSilent() {
  std::erase_if(waits_, [](const auto& entry) {
    return SecondsSince(entry.second.heard) > kWaitLastsSeconds;
  });
}

void Waits::Take(const std::string& run, const v1::ReportWaitRequest& report) {
  const MutexLock lock(mutex_);
  DropSilent();
  waits_.erase(run);
  if (report.ongoing()) waits_[run] = {report, Clock::now()};
}

void Waits::AddNote(const v1::RunStatus& run, v1::GetAlarmsResponse& response) {
  const MutexLock lock(mutex_);
  DropSilent();
  const auto found = waits_.find(run.name());
  if (found == waits_.end() || run.launches().empty()) return;
  const v1::ReportWaitRequest& wait = found->second.report;
  if (wait.version() != run.current().number()) return;
  v1::Alarm& note = *response.add_notes();
  note.set_kind(v1::ALARM_KIND_TRAINER_WAITING);
  note.set_run(run.name());
  note.set_seen(fmt::format("At version {}, the trainer has waited {} for {}.",
                            wait.version(), FormatSeconds(wait.seconds()),
                            Printable(wait.waited_for())));
  note.set_cause(
      "It takes no step until they catch up, because of `max_ahead` or a call "
      "of `wait_for_engines`.");
  note.set_fix(
      "If it lasts, see in `unstick status` why they do not load. Close a "
      "subscriber that is done, or raise `max_ahead`.");
}

}  // namespace unstick
