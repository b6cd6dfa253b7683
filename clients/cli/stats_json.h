// What `stats` and `doctor` print with --json: one line each, as docs/cli.md
// lists.
#ifndef UNSTICK_CLIENTS_CLI_STATS_JSON_H_
#define UNSTICK_CLIENTS_CLI_STATS_JSON_H_

#include <span>
#include <string>

#include "clients/cli/comparison.h"
#include "clients/cli/forecast.h"
#include "unstick/v1/stats.pb.h"

namespace unstick::cli {

std::string VersionStatsJson(const v1::VersionStats& stats, v1::Detail detail);
std::string RangeStatsJson(std::span<const v1::VersionStats> versions,
                           v1::Detail detail);

std::string AlarmsJson(const v1::GetAlarmsResponse& response);
std::string ForecastJson(const Forecast& forecast);
std::string ComparisonJson(const Comparison& comparison);

}  // namespace unstick::cli

#endif  // UNSTICK_CLIENTS_CLI_STATS_JSON_H_
