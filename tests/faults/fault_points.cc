// Stops this process at a named point that the harness has armed, by making a
// file of that name in $FAULT_POINTS. The harness then does the damage.
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>

extern "C" __attribute__((visibility("default"))) void unstick_fault_point(
    const char* name) {
  static const char* const folder = std::getenv("FAULT_POINTS");
  if (folder == nullptr) return;
  const std::string armed = std::string(folder) + "/" + name;
  const std::string reached = armed + "@" + std::to_string(getpid());
  // Of all threads and processes, only one can take the file.
  if (std::rename(armed.c_str(), reached.c_str()) == 0) std::raise(SIGSTOP);
}
