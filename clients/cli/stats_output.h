// What `unstick stats` prints for people and for spreadsheets.
#ifndef UNSTICK_CLIENTS_CLI_STATS_OUTPUT_H_
#define UNSTICK_CLIENTS_CLI_STATS_OUTPUT_H_

#include <span>
#include <string>
#include <vector>

#include "unstick/v1/stats.pb.h"

namespace unstick::cli {

// The layers or the tensors, whichever were asked for.
inline const google::protobuf::RepeatedPtrField<v1::Part>& PartsOf(
    const v1::VersionStats& stats, v1::Detail detail) {
  return detail == v1::DETAIL_LAYERS ? stats.layers() : stats.tensors();
}

// Why figures are missing, in sentences.
std::vector<std::string> Gaps(std::span<const v1::VersionStats> versions);

std::string VersionStatsText(const v1::VersionStats& stats, v1::Detail detail);
std::string RangeStatsText(std::span<const v1::VersionStats> versions,
                           v1::Detail detail);

// A row for each version, or for each of its parts.
std::string StickingCsv(std::span<const v1::VersionStats> versions,
                        v1::Detail detail);
// A row for each version and lag.
std::string MismatchCsv(std::span<const v1::VersionStats> versions);

}  // namespace unstick::cli

#endif  // UNSTICK_CLIENTS_CLI_STATS_OUTPUT_H_
