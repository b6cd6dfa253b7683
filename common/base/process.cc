#include "base/process.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "base/wait.h"

namespace unstick {

constexpr double kDyingSeconds = 5;

absl::StatusOr<std::unique_ptr<Process>> Process::Start(
    std::vector<std::string> arguments, int passed, int as) {
  arguments.insert(arguments.begin(), "unstick");
  std::vector<char*> argv(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) argv[i] = arguments[i].data();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, passed, as);
  pid_t pid = 0;
  // By this name it is the same release, even if the file has been replaced.
  errno = posix_spawn(&pid, "/proc/self/exe", &actions, nullptr, argv.data(),
                      environ);
  absl::Status failure = SystemError("cannot start", "a child process");
  posix_spawn_file_actions_destroy(&actions);
  if (!failure.ok()) return failure;
  return std::unique_ptr<Process>(new Process(pid));
}

void Process::Signal(int signal) {
  const MutexLock lock(mutex_);
  if (!outcome_) kill(pid_, signal);
}

void Process::Kill() {
  Signal(SIGKILL);
  Poll(After(kDyingSeconds), [&] { return Outcome().has_value(); });
}

void Process::KillAfter(double seconds) {
  Poll(After(seconds), [&] { return Outcome().has_value(); });
  Kill();
}

std::optional<std::string> Process::Outcome() {
  const MutexLock lock(mutex_);
  int status = 0;
  if (!outcome_ && waitpid(pid_, &status, WNOHANG) != 0) {
    outcome_ = WIFSIGNALED(status)
                   ? fmt::format("died of signal {}", WTERMSIG(status))
                   : fmt::format("exited with {}", WEXITSTATUS(status));
  }
  return outcome_;
}

bool IsRunning(pid_t pid) {
  if (kill(pid, 0) != 0 && errno == ESRCH) return false;
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), line);
  const size_t name_end = line.rfind(") ");
  return name_end == std::string::npos || line[name_end + 2] != 'Z';
}

}  // namespace unstick
