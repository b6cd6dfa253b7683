// Gives a service's flags that were not typed their values from the
// environment, and then from the config file. Mistakes are thrown, as the
// parser's own are.
#ifndef UNSTICK_MAIN_SETTINGS_H_
#define UNSTICK_MAIN_SETTINGS_H_

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

#include "bridge/server/options.h"

namespace unstick {

// "UNSTICK_STATE_DIR" for "--state-dir".
std::string VariableOf(const std::string& flag);

// Returns the config file's path, or empty.
std::string Configure(CLI::App& command, ServerOptions& options);

// Only the file's [[engines]].
void TakeEnginesFrom(const std::string& path, ServerOptions& options);

}  // namespace unstick

#endif  // UNSTICK_MAIN_SETTINGS_H_
