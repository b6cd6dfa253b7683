#include "bridge/stats/mismatch_recorder.h"

#include <xxhash.h>

#include <algorithm>
#include <optional>
#include <string_view>

#include "base/text.h"
#include "bridge/stats/mismatch_alarm.h"
#include "figures/mismatch.h"

namespace unstick {
namespace {

// No version has this number, so it holds the run's first and last reports at
// lag 0.
constexpr uint64_t kRecent = 0;
// The alarm looks back over this many reported versions, beside those it needs.
constexpr uint64_t kLookBack = 256;

// A run's ids are spread over records, each of which forgets its oldest, so
// that a report rewrites little and about the last 65,000 are known.
constexpr uint64_t kIdRecords = 256;
constexpr size_t kIdsPerRecord = 256;

absl::StatusOr<v1::MismatchRecord> Load(Records& records,
                                        const std::string& run,
                                        uint64_t number) {
  ASSIGN_OR_RETURN(const std::optional<std::string> bytes,
                   records.Get(run, RecordKind::kMismatch, number));
  v1::MismatchRecord record;
  if (bytes && !record.ParseFromString(*bytes)) {
    return Internal("mismatch record {} of run {} is damaged", number,
                    Quoted(run));
  }
  return record;
}

absl::Status Store(Records& records, const std::string& run, uint64_t number,
                   const v1::MismatchRecord& record) {
  return records.Put(run, RecordKind::kMismatch, number,
                     record.SerializeAsString());
}

// Whether the report is new. One without an id always is.
absl::StatusOr<bool> Remember(Records& records, const std::string& run,
                              const v1::ReportMismatchRequest& report) {
  if (report.id().empty()) return true;
  const uint64_t hash =
      XXH64(report.id().data(), report.id().size(), report.trainer_version());
  const std::string_view id(reinterpret_cast<const char*>(&hash), sizeof(hash));
  const uint64_t number = hash % kIdRecords;
  ASSIGN_OR_RETURN(const std::optional<std::string> stored,
                   records.Get(run, RecordKind::kReportIds, number));
  std::string ids = stored.value_or("");
  for (size_t at = 0; at < ids.size(); at += id.size()) {
    if (ids.compare(at, id.size(), id) == 0) return false;
  }
  if (ids.size() >= kIdsPerRecord * id.size()) ids.erase(0, id.size());
  ids += id;
  RETURN_IF_ERROR(records.Put(run, RecordKind::kReportIds, number, ids));
  return true;
}

absl::Status AddToRecent(Records& records, const std::string& run,
                         uint64_t version, const v1::MismatchRecord& report) {
  const v1::MismatchSums* sums = AtLagZero(report);
  if (sums == nullptr || sums->bands().empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(v1::MismatchRecord recent, Load(records, run, kRecent));
  if (recent.sums_size() >= kRecentReports) {
    recent.mutable_sums()->DeleteSubrange(0, 1);
  }
  *recent.add_sums()->mutable_bands() = sums->bands();
  AddToFirst(version, *sums, *recent.mutable_first());
  return Store(records, run, kRecent, recent);
}

}  // namespace

absl::StatusOr<v1::ReportMismatchResponse> MismatchRecorder::Add(
    const std::string& run, uint64_t current,
    const v1::ReportMismatchRequest& report) {
  ASSIGN_OR_RETURN(const v1::MismatchRecord added, SumsOf(report, current));
  v1::ReportMismatchResponse response;
  for (const v1::MismatchSums& sums : added.sums()) {
    *response.add_mismatch() = MismatchOf(sums);
  }
  if (added.sums().empty()) return response;

  const auto store = [&](Records& records) -> absl::Status {
    ASSIGN_OR_RETURN(const bool is_new, Remember(records, run, report));
    response.set_repeated(!is_new);
    if (!is_new) return absl::OkStatus();
    const uint64_t version = report.trainer_version();
    ASSIGN_OR_RETURN(v1::MismatchRecord pooled, Load(records, run, version));
    Merge(added, pooled);
    RETURN_IF_ERROR(Store(records, run, version, pooled));
    return AddToRecent(records, run, version, added);
  };
  RETURN_IF_ERROR(records_.Transact(store));
  return response;
}

absl::StatusOr<std::vector<v1::Mismatch>> MismatchRecorder::Read(
    const std::string& run, uint64_t version) {
  std::vector<v1::Mismatch> figures;
  if (version == kRecent) return figures;
  ASSIGN_OR_RETURN(const v1::MismatchRecord record,
                   Load(records_, run, version));
  for (const v1::MismatchSums& sums : record.sums()) {
    figures.push_back(MismatchOf(sums));
  }
  return figures;
}

absl::Status MismatchRecorder::ForgetRecent(const std::string& run) {
  return records_.Erase(run, RecordKind::kMismatch, kRecent, kRecent);
}

absl::Status MismatchRecorder::AddAlarms(const v1::Version& current,
                                         uint64_t base,
                                         const AlarmLimits& limits,
                                         v1::GetAlarmsResponse& response) {
  const std::string& run = current.run();
  const uint64_t count =
      kLookBack + std::min(limits.versions, current.number());
  ASSIGN_OR_RETURN(const std::vector<uint64_t> versions,
                   records_.Newest(run, RecordKind::kMismatch, count));
  ASSIGN_OR_RETURN(const v1::MismatchRecord recent,
                   Load(records_, run, kRecent));
  MismatchStreak streak(current, recent, limits);
  for (const uint64_t version : versions) {
    if (version == kRecent || version < base) break;
    ASSIGN_OR_RETURN(const v1::MismatchRecord record,
                     Load(records_, run, version));
    const v1::MismatchSums* sums = AtLagZero(record);
    if (sums != nullptr && !streak.Extend(version, *sums)) break;
  }
  streak.Conclude(response);
  return absl::OkStatus();
}

}  // namespace unstick
