// Flags and checks that several of the client's commands share.
#ifndef UNSTICK_MAIN_CLIENT_FLAGS_H_
#define UNSTICK_MAIN_CLIENT_FLAGS_H_

#include <CLI/CLI.hpp>

#include "main/flag_types.h"
#include "main/flags.h"

namespace unstick {

template <typename T>
CLI::Option* AddNumber(CLI::App& command, const char* name, T& value,
                       const char* help, uint64_t least = 0) {
  return command
      .add_option_function<uint64_t>(
          name, [&value](uint64_t given) { value = given; }, help)
      ->transform(Whole(least))
      ->type_name("N");
}

void AddTimeout(CLI::App& command, cli::Arguments& arguments, const char* help);
void AddAddress(CLI::App& command, cli::Arguments& arguments);
// The address and the run.
void AddSidecar(CLI::App& command, cli::Arguments& arguments,
                const char* run_help = "The run (default: default)");
void AddRounding(CLI::App& command, Settings& settings, const char* mode_help);
void AddKeepAndTie(CLI::App& command, cli::Arguments& arguments,
                   const char* keep_help);

inline absl::StatusOr<int> ExitCodeOf(absl::StatusOr<int> code) { return code; }
inline absl::StatusOr<int> ExitCodeOf(const absl::Status& status) {
  RETURN_IF_ERROR(status);
  return 0;
}

// Throws if flags do not go together.
using FlagCheck = void (*)(const CLI::App&, const cli::Arguments&);

// Returns a function that adds a command under `parent`.
inline auto CommandsOf(CLI::App& parent, ClientCommand& client) {
  return [&](const char* name, auto* run, const char* help, const char* footer,
             FlagCheck check = nullptr) -> CLI::App& {
    CLI::App& command = *parent.add_subcommand(name, help);
    command.footer(footer)->callback([&client, &command, run, check] {
      if (check != nullptr) check(command, client.arguments);
      client.run = [run](const cli::Arguments& arguments) {
        return ExitCodeOf(run(arguments));
      };
    });
    command.add_flag("--json", client.arguments.json,
                     "Print JSON, for programs");
    return command;
  };
}

}  // namespace unstick

#endif  // UNSTICK_MAIN_CLIENT_FLAGS_H_
