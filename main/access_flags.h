// The flags for TLS and tokens.
#ifndef UNSTICK_MAIN_ACCESS_FLAGS_H_
#define UNSTICK_MAIN_ACCESS_FLAGS_H_

#include <CLI/CLI.hpp>
#include <vector>

#include "bridge/access/options.h"

namespace unstick {

// What a server asks of its callers.
std::vector<CLI::Option*> AddGateFlags(CLI::App& command,
                                       AccessOptions& options);

// What a process shows to a server. They set its environment, where each
// connection finds them, and so do those of its children. `insecure` may be
// null.
void AddCredentialFlags(CLI::App& command, bool* insecure);

}  // namespace unstick

#endif  // UNSTICK_MAIN_ACCESS_FLAGS_H_
