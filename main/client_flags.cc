#include "main/client_flags.h"

#include <absl/strings/str_split.h>

#include "base/wait.h"
#include "main/access_flags.h"
#include "model/names.h"

namespace unstick {

void AddTimeout(CLI::App& command, cli::Arguments& arguments,
                const char* help) {
  command
      .add_option_function<double>(
          "--timeout",
          [&](double seconds) {
            const absl::Status valid = CheckSeconds("--timeout", seconds);
            if (!valid.ok()) throw CLI::ValidationError(MessageOf(valid));
            arguments.timeout = seconds;
          },
          help)
      ->type_name("SECONDS");
}

void AddAddress(CLI::App& command, cli::Arguments& arguments) {
  command
      .add_option("--address", arguments.address,
                  "HOST:PORT or unix:PATH (default: UNSTICK_ADDRESS, or the "
                  "socket of a default `unstick serve`)")
      ->type_name("ADDR");
  AddCredentialFlags(command, /*insecure=*/nullptr);
}

void AddSidecar(CLI::App& command, cli::Arguments& arguments,
                const char* run_help) {
  AddAddress(command, arguments);
  command.add_option("--run", arguments.run, run_help)->type_name("NAME");
}

void AddRounding(CLI::App& command, Settings& settings, const char* mode_help) {
  AddNumber(command, "--seed", settings.seed, "The rounding seed (default: 0)");
  command
      .add_option_function<std::string>(
          "--mode",
          [&](const std::string& name) { settings.mode = ModeFromName(name); },
          mode_help)
      ->check(CLI::IsMember({"stochastic", "held", "nearest", "fp16"})
                  .description(""))
      ->type_name("stochastic|held|nearest|fp16");
  AddNumber(command, "--redraw-every", settings.redraw_every,
            "Steps for which a stochastic draw lasts (default: 1)", 1);
}

void AddKeepAndTie(CLI::App& command, cli::Arguments& arguments,
                   const char* keep_help) {
  Settings& settings = arguments.settings;
  AddRepeated(
      command, "--keep",
      [&](const std::string& pattern) {
        if (!settings.keep) settings.keep.emplace();
        settings.keep->insert(pattern);
      },
      keep_help)
      ->type_name("GLOB");
  AddRepeated(
      command, "--tie",
      [&](const std::string& names) {
        arguments.ties.push_back(absl::StrSplit(names, '='));
      },
      "Declare that these names are one tensor; repeatable")
      ->type_name("NAME=NAME");
}

}  // namespace unstick
