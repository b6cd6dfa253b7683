// The coordinator's flags for the sample and the alarms.
#ifndef UNSTICK_MAIN_STATS_FLAGS_H_
#define UNSTICK_MAIN_STATS_FLAGS_H_

#include <CLI/CLI.hpp>
#include <vector>

#include "bridge/stats/settings.h"

namespace unstick {

// The command must have --join already, if it is to have it.
std::vector<CLI::Option*> AddStatsFlags(CLI::App& command,
                                        StatsSettings& settings);

}  // namespace unstick

#endif  // UNSTICK_MAIN_STATS_FLAGS_H_
