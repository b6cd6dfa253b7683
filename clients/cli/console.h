// What the commands share: the way to the sidecar, and the terminal.
#ifndef UNSTICK_CLIENTS_CLI_CONSOLE_H_
#define UNSTICK_CLIENTS_CLI_CONSOLE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "base/wait.h"
#include "clients/cli/commands.h"
#include "clients/cpp/connection.h"

namespace unstick::cli {

ConnectOptions ConnectOptionsOf(const Arguments& arguments);
// `timeout` is for each call.
absl::StatusOr<std::unique_ptr<Connection>> Connect(const Arguments& arguments,
                                                    double timeout);
v1::Detail DetailOf(const Arguments& arguments);

// Writes and flushes standard output.
absl::Status Print(std::string_view text);

// A bar on standard error, if that is a terminal and the work takes long.
class Progress {
 public:
  explicit Progress(std::string label, uint64_t total_bytes = 0);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { Erase(); }

  void Restart(uint64_t total_bytes);
  void Advance(uint64_t bytes);
  void Erase();

 private:
  const std::string label_;
  const bool on_terminal_;
  uint64_t total_ = 0;
  uint64_t done_ = 0;
  Clock::time_point start_;
  Clock::time_point next_draw_;
  bool drawn_ = false;
};

}  // namespace unstick::cli

#endif  // UNSTICK_CLIENTS_CLI_CONSOLE_H_
