#include "main/flags.h"

#include <CLI/CLI.hpp>
#include <cstdio>
#include <string>

#include "base/release.h"
#include "base/text.h"
#include "main/commands.h"
#include "main/service_flags.h"

namespace unstick {
namespace {

// "unstick engines add", as far as it was typed.
std::string CommandLine(const CLI::App& app) {
  const auto used = app.get_subcommands();
  return app.get_name() + (used.empty() ? "" : " " + CommandLine(*used[0]));
}

}  // namespace

Command ParseFlags(int argc, char** argv) {
  CLI::App app(
      "Unstick rounds fp32 master weights stochastically to bf16, and serves "
      "the\nsame bits, versioned, to trainers and inference engines.\n",
      "unstick");
  app.set_version_flag("--version", std::string("unstick ") + kRelease);
  app.require_subcommand(0, 1);
  ServiceCommand service;
  ClientCommand client;
  AddServiceCommands(app, service);
  AddCheckpointCommands(app, client);
  AddControlCommands(app, client);
  AddDiagnosisCommands(app, client);
  AddEngineCommands(app, client);
  app.footer("Run `unstick COMMAND --help` for a command's flags.");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& done) {
    return Exit{app.exit(done)};
  } catch (const CLI::ParseError& error) {
    const auto used = app.get_subcommands();
    const std::string problem = used.empty() && argc > 1
                                    ? Quoted(argv[1]) + " is not a command"
                                    : Printable(error.what());
    std::fprintf(stderr, "unstick: %s (see `%s --help`)\n", problem.c_str(),
                 CommandLine(app).c_str());
    return Exit{2};
  }
  if (service.start != nullptr) return service;
  if (client.run != nullptr) return client;
  std::fputs(app.help().c_str(), stderr);
  return Exit{2};
}

}  // namespace unstick
