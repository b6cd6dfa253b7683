// The command line of `unstick`.
#ifndef UNSTICK_MAIN_FLAGS_H_
#define UNSTICK_MAIN_FLAGS_H_

#include <variant>

#include "bridge/server/server.h"
#include "clients/cli/commands.h"

namespace unstick {

struct ClientCommand {
  absl::Status (*run)(const cli::Arguments&) = nullptr;
  cli::Arguments arguments;
};

// Help or a usage error has been printed.
struct Exit {
  int code;
};

using Command = std::variant<Exit, ServerOptions, ClientCommand>;

Command ParseFlags(int argc, char** argv);

}  // namespace unstick

#endif  // UNSTICK_MAIN_FLAGS_H_
