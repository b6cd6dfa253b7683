#include "bench/coordinator_process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <vector>

namespace unstick::bench {

absl::StatusOr<std::unique_ptr<CoordinatorProcess>> CoordinatorProcess::Start(
    const std::string& executable) {
  std::unique_ptr<CoordinatorProcess> self(new CoordinatorProcess);
  const std::string parent = Environment("TMPDIR");
  std::string directory =
      (parent.empty() ? "/tmp" : parent) + "/unstick-bench-XXXXXX";
  if (mkdtemp(directory.data()) == nullptr) {
    return SystemError("cannot create", directory);
  }
  self->directory_ = directory;
  RETURN_IF_ERROR(self->Spawn(executable));
  RETURN_IF_ERROR(self->ReadAddress());
  return self;
}

CoordinatorProcess::~CoordinatorProcess() {
  if (pid_ > 0) {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }
  std::error_code ignored;
  if (!directory_.empty()) std::filesystem::remove_all(directory_, ignored);
}

absl::Status CoordinatorProcess::Spawn(const std::string& executable) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return SystemError("cannot make", "a pipe");
  output_ = Descriptor(ends[0]);
  const Descriptor theirs(ends[1]);

  std::vector<std::string> words = {
      executable, "coordinator", "--listen=127.0.0.1:0",
      "--state-dir=" + directory_, fmt::format("--exit-with={}", getpid())};
  std::vector<char*> argv(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();
  setenv("SPDLOG_LEVEL", "err", /*replace=*/0);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDOUT_FILENO);
  int error =
      posix_spawn(&pid_, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error == 0) error = clock_getcpuclockid(pid_, &clock_);
  return absl::ErrnoToStatus(error, "cannot start " + executable);
}

absl::Status CoordinatorProcess::ReadAddress() {
  constexpr int kPatienceMilliseconds = 60'000;
  pollfd readable = {output_.get(), POLLIN, 0};
  std::string line;
  for (char next = 0; poll(&readable, 1, kPatienceMilliseconds) == 1 &&
                      read(output_.get(), &next, 1) == 1;
       line += next) {
    if (next != '\n') continue;
    // "listening on ADDR"
    ASSIGN_OR_RETURN(address_, ParseAddress(line.substr(line.rfind(' ') + 1)));
    return absl::OkStatus();
  }
  return Unavailable("the coordinator did not start");
}

double CoordinatorProcess::CpuSeconds() const {
  timespec time = {};
  clock_gettime(clock_, &time);
  return static_cast<double>(time.tv_sec) +
         static_cast<double>(time.tv_nsec) / 1e9;
}

}  // namespace unstick::bench
