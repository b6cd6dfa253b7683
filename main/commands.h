// Each adds one group of the client's commands to the command line.
#ifndef UNSTICK_MAIN_COMMANDS_H_
#define UNSTICK_MAIN_COMMANDS_H_

#include <CLI/CLI.hpp>

#include "main/flags.h"

namespace unstick {

// push, pull and round
void AddCheckpointCommands(CLI::App& app, ClientCommand& client);
// ping, status, versions, watch, release, reclaim, pin, unpin, rollback, runs
void AddControlCommands(CLI::App& app, ClientCommand& client);
// stats and doctor
void AddDiagnosisCommands(CLI::App& app, ClientCommand& client);
// engines
void AddEngineCommands(CLI::App& app, ClientCommand& client);

}  // namespace unstick

#endif  // UNSTICK_MAIN_COMMANDS_H_
