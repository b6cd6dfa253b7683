#include "bridge/stats/server_alarms.h"

#include <string>

#include "base/text.h"
#include "proto/sync_words.h"

namespace unstick {
namespace {

std::string Who(const v1::MemberStatus& member) {
  return fmt::format("Sidecar {} on host {}", Quoted(member.sidecar().name()),
                     Quoted(member.host()));
}

v1::Alarm Lost(const v1::MemberStatus& member, double age,
               const AlarmLimits& limits) {
  v1::Alarm alarm;
  alarm.set_kind(v1::ALARM_KIND_SIDECAR_LOST);
  alarm.set_subject(member.sidecar().name());
  alarm.set_seen(
      Printable(fmt::format("{} is lost, and was last heard from {} ago: {}.",
                            Who(member), FormatSeconds(age), member.lost())));
  alarm.set_cause(
      std::string(member.stopped()
                      ? "Its job has ended, or its host was taken away. "
                      : "Its process was killed or crashed, or its host is "
                        "down or cut off. ") +
      "Its trainer ranks cannot publish, its engines cannot load, and the "
      "shards that only it held are gone.");
  alarm.set_fix(fmt::format(
      "Read its log, and start it again under the same name. Otherwise it "
      "is forgotten after {}.",
      FormatSeconds(limits.forget_seconds)));
  return alarm;
}

v1::Alarm CannotServe(const std::string& subject, const std::string& who,
                      const std::string& problem) {
  v1::Alarm alarm;
  alarm.set_kind(v1::ALARM_KIND_CANNOT_SERVE);
  alarm.set_subject(subject);
  alarm.set_seen(Printable(fmt::format("{} cannot serve: {}.", who, problem)));
  alarm.set_cause(
      "It answers, but new clients or commits fail. Its files were removed, "
      "its disk is full, it is at a limit, or its certificate is not valid.");
  alarm.set_fix(
      "Mend what it names. A restart loses the weights that are only in its "
      "memory.");
  return alarm;
}

v1::Alarm DiskFailing(const v1::MemberStatus& member) {
  v1::Alarm alarm;
  alarm.set_kind(v1::ALARM_KIND_DISK_FAILING);
  alarm.set_subject(member.sidecar().name());
  alarm.set_seen(
      Printable(fmt::format("{}: {}.", Who(member), member.disk_failure())));
  alarm.set_cause(
      "Its --weights-dir is full, has been removed, or cannot be written. The "
      "weights are still served from memory.");
  alarm.set_fix("Make room there, or mend the folder. It tries again itself.");
  return alarm;
}

}  // namespace

void AddServerAlarms(const v1::GetStatusResponse& status,
                     const google::protobuf::Timestamp& now,
                     const AlarmLimits& limits,
                     v1::GetAlarmsResponse& response) {
  if (!status.health_problem().empty()) {
    *response.add_alarms() =
        CannotServe("", "The coordinator", status.health_problem());
  }
  for (const v1::MemberStatus& member : status.members()) {
    if (!member.lost().empty()) {
      const double age = SecondsBetween(member.last_seen(), now);
      if (age > limits.forget_seconds) continue;
      *(member.stopped() ? response.add_notes() : response.add_alarms()) =
          Lost(member, age, limits);
      continue;
    }
    if (!member.health_problem().empty()) {
      *response.add_alarms() = CannotServe(member.sidecar().name(), Who(member),
                                           member.health_problem());
    }
    if (!member.disk_failure().empty())
      *response.add_alarms() = DiskFailing(member);
  }
}

}  // namespace unstick
