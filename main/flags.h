// The command line of `unstick`.
#ifndef UNSTICK_MAIN_FLAGS_H_
#define UNSTICK_MAIN_FLAGS_H_

#include <functional>
#include <variant>

#include "bridge/server/host.h"
#include "clients/cli/commands.h"

namespace unstick {

struct ServiceCommand {
  absl::StatusOr<std::unique_ptr<Service>> (*start)(const HostOptions&) =
      nullptr;
  HostOptions options;
  int exit_with = 0;  // A process's id, or 0.
};

struct ClientCommand {
  // Returns the exit code.
  std::function<absl::StatusOr<int>(const cli::Arguments&)> run;
  cli::Arguments arguments;
};

// Help or a usage error has been printed.
struct Exit {
  int code;
};

using Command = std::variant<Exit, ServiceCommand, ClientCommand>;

Command ParseFlags(int argc, char** argv);

}  // namespace unstick

#endif  // UNSTICK_MAIN_FLAGS_H_
