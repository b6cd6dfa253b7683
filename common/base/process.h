// A child that runs this same executable, and is killed with its owner.
#ifndef UNSTICK_BASE_PROCESS_H_
#define UNSTICK_BASE_PROCESS_H_

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "base/status.h"

namespace unstick {

// Thread-safe.
class Process {
 public:
  // The child gets the descriptor `passed` under the number `as`.
  static absl::StatusOr<std::unique_ptr<Process>> Start(
      std::vector<std::string> arguments, int passed, int as);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() { Kill(); }

  void Signal(int signal);
  // Waits a few seconds for its end, since one can be stuck in a driver.
  void Kill();
  // The same, after it has had that long to end by itself.
  void KillAfter(double seconds);
  // Such as "exited with 1". Nothing while it runs.
  std::optional<std::string> Outcome();

 private:
  explicit Process(pid_t pid) : pid_(pid) {}

  const pid_t pid_;
  Mutex mutex_;
  std::optional<std::string> outcome_ ABSL_GUARDED_BY(mutex_);
};

// False too for one that has ended and not been waited for.
bool IsRunning(pid_t pid);

}  // namespace unstick

#endif  // UNSTICK_BASE_PROCESS_H_
