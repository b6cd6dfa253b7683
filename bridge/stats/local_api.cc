#include "bridge/stats/local_api.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "base/text.h"
#include "bridge/coordinator/identity.h"
#include "bridge/stats/server_alarms.h"
#include "bridge/stats/sync_alarms.h"
#include "bridge/stats/waits.h"
#include "proto/sync_words.h"

namespace unstick {
namespace {

constexpr uint64_t kPageVersions = 1000;
constexpr size_t kPageBytes = 2 << 20;  // Within what gRPC takes by default.
constexpr size_t kLongestWaitedFor = 1000;

struct Range {
  uint64_t first;
  uint64_t last;
  uint64_t space = 1;
};

absl::StatusOr<Range> RangeOf(const v1::GetStatsRequest& request,
                              const v1::Version& current) {
  if (request.first() > 0 && request.newest() > 0) {
    return Invalid("give either a first version or a count, not both");
  }
  if (request.last() > 0 && request.first() > request.last()) {
    return Invalid("the range from version {} to {} is empty", request.first(),
                   request.last());
  }
  if (request.first() > current.number()) {
    return NotFound("run {} has no version {}: it is at version {}",
                    Quoted(current.run()), request.first(), current.number());
  }
  Range range = {std::max<uint64_t>(request.first(), 1), current.number()};
  if (request.last() > 0) range.last = std::min(request.last(), range.last);
  if (request.newest() > 0) {
    range.first = range.last - std::min(request.newest(), range.last) + 1;
  } else if (request.first() == 0 && request.last() == 0) {
    range.first = range.last;
  }
  if (request.points() > 0) {
    range.space = CeilDiv(range.last - range.first + 1,
                          std::min<uint64_t>(request.points(), kPageVersions));
    range.first += (range.last - range.first) % range.space;
  }
  return range;
}

class LocalStatsApi final : public StatsApi {
 public:
  LocalStatsApi(CoordinatorChannel& coordinator, Statistics& statistics,
                IsOwnVersion is_own)
      : coordinator_(coordinator),
        statistics_(statistics),
        is_own_(std::move(is_own)) {}

  absl::Status GetStats(const v1::GetStatsRequest& request,
                        v1::GetStatsResponse& response) override {
    if (!v1::Detail_IsValid(request.detail())) {
      return Invalid("detail {} is not known", int{request.detail()});
    }
    ASSIGN_OR_RETURN(const v1::Version current, Find(request.run(), 0));
    ASSIGN_OR_RETURN(const Range range, RangeOf(request, current));
    response.set_last(range.last);
    size_t bytes = 0;
    for (uint64_t number = range.first; number <= range.last;
         number += range.space) {
      if (bytes >= kPageBytes || response.versions_size() == kPageVersions) {
        response.set_next(number);
        break;
      }
      ASSIGN_OR_RETURN(const v1::Version version, Find(request.run(), number));
      if (version.number() != number) {  // It has left the history.
        number += (version.number() - number - 1) / range.space * range.space;
        continue;
      }
      v1::VersionStats& stats = *response.add_versions();
      ASSIGN_OR_RETURN(stats, statistics_.Read(version, request));
      bytes += stats.ByteSizeLong();
    }
    if (!response.versions().empty()) return absl::OkStatus();
    return NotFound("version {} of run {} is older than --history keeps",
                    range.last, Quoted(current.run()));
  }

  absl::Status GetAlarms(const v1::GetAlarmsRequest& request,
                         v1::GetAlarmsResponse& response) override {
    v1::GetStatusRequest question;
    question.set_run(request.run());
    v1::GetStatusResponse status;
    RETURN_IF_ERROR(coordinator_.GetStatus(question, status));
    const auto now = TimestampNow();
    const AlarmLimits& limits = statistics_.settings().limits;
    AddServerAlarms(status, now, limits, response);
    for (const v1::RunStatus& run : status.runs()) {
      response.add_runs(run.name());
      AddSyncAlarms(run, now, limits, response);
      waits_.AddNote(run, response);
      if (run.has_current()) statistics_.AddAlarms(run.current(), response);
    }
    for (auto* list : {response.mutable_alarms(), response.mutable_notes()}) {
      std::stable_sort(list->pointer_begin(), list->pointer_end(),
                       [](const v1::Alarm* a, const v1::Alarm* b) {
                         return std::tuple(a->run(), a->kind(), a->subject()) <
                                std::tuple(b->run(), b->kind(), b->subject());
                       });
    }
    return absl::OkStatus();
  }

  absl::Status ReportMismatch(const v1::ReportMismatchRequest& request,
                              v1::ReportMismatchResponse& response) override {
    ASSIGN_OR_RETURN(const v1::Version current, Find(request.run(), 0));
    RETURN_IF_ERROR(CheckOwn(current.run(), request.trainer_version(),
                             request.trainer_identity()));
    ASSIGN_OR_RETURN(const v1::ReportMismatchRequest report,
                     WithOwnRollouts(current.run(), request));
    ASSIGN_OR_RETURN(response, statistics_.AddMismatch(current, report));
    return absl::OkStatus();
  }

  absl::Status ReportWait(const v1::ReportWaitRequest& request,
                          v1::ReportWaitResponse& /*response*/) override {
    RETURN_IF_ERROR(CheckSeconds("the wait", request.seconds()));
    if (request.waited_for().size() > kLongestWaitedFor) {
      return Invalid("waited_for has more than {} bytes", kLongestWaitedFor);
    }
    ASSIGN_OR_RETURN(const v1::Version current, Find(request.run(), 0));
    if (request.version() == 0 || request.version() > current.number()) {
      return NotFound("run {} has no version {}: it is at version {}",
                      Quoted(current.run()), request.version(),
                      current.number());
    }
    RETURN_IF_ERROR(
        CheckOwn(current.run(), request.version(), request.identity()));
    waits_.Take(current.run(), request);
    if (request.ongoing() || request.seconds() == 0) return absl::OkStatus();
    v1::Stages stages;
    stages.set_waited(request.seconds());
    stages.set_waited_for(Printable(request.waited_for()));
    statistics_.NoteStages(current.run(), request.version(), stages);
    return absl::OkStatus();
  }

 private:
  // Not a refusal, which would end a training that has only lost its server.
  absl::Status CheckOwn(const std::string& run, uint64_t number,
                        const v1::VersionIdentity& identity) const {
    if (is_own_(run, number, identity)) return absl::OkStatus();
    return NotFound("{}", NotOwnVersion(run, number));
  }

  // The lag to a version of another ledger is not known.
  absl::StatusOr<v1::ReportMismatchRequest> WithOwnRollouts(
      const std::string& run, v1::ReportMismatchRequest report) const {
    const auto& identities = report.rollout_identities();
    if (!identities.empty() &&
        identities.size() != report.rollout_versions_size()) {
      return Invalid("the report has {} rollout identities for {} versions",
                     identities.size(), report.rollout_versions_size());
    }
    // Many sequences share few versions, and each question reads the ledger.
    std::map<std::pair<uint64_t, std::string>, bool> own;
    for (int i = 0; i < identities.size(); ++i) {
      const uint64_t number = report.rollout_versions(i);
      const auto [entry, is_new] =
          own.try_emplace({number, identities[i].SerializeAsString()});
      if (is_new) entry->second = is_own_(run, number, identities[i]);
      if (!entry->second) report.set_rollout_versions(i, 0);
    }
    return report;
  }

  // 0 is the current one.
  absl::StatusOr<v1::Version> Find(const std::string& run, uint64_t number) {
    v1::ListVersionsRequest request;
    request.set_run(run);
    request.set_limit(1);
    if (number > 0) request.set_after(number - 1);
    v1::ListVersionsResponse response;
    RETURN_IF_ERROR(coordinator_.ListVersions(request, response));
    if (response.versions().empty()) {
      return WrongBits("the ledger lacks version {}", number);
    }
    return response.versions(0);
  }

  CoordinatorChannel& coordinator_;
  Statistics& statistics_;
  const IsOwnVersion is_own_;
  Waits waits_;
};

}  // namespace

std::unique_ptr<StatsApi> MakeLocalStatsApi(CoordinatorChannel& coordinator,
                                            Statistics& statistics,
                                            IsOwnVersion is_own) {
  return std::make_unique<LocalStatsApi>(coordinator, statistics,
                                         std::move(is_own));
}

}  // namespace unstick
