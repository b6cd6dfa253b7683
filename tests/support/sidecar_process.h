// A real `unstick serve` in a directory of its own, for as long as this lives.
#ifndef UNSTICK_TESTS_SUPPORT_SIDECAR_PROCESS_H_
#define UNSTICK_TESTS_SUPPORT_SIDECAR_PROCESS_H_

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace unstick::testing {

class SidecarProcess {
 public:
  explicit SidecarProcess(std::vector<std::string> flags = {"--device", "cpu"})
      : flags_(std::move(flags)) {
    if (mkdtemp(directory_.data()) == nullptr) std::abort();
    Start();
  }
  SidecarProcess(const SidecarProcess&) = delete;
  SidecarProcess& operator=(const SidecarProcess&) = delete;
  ~SidecarProcess() {
    Kill();
    std::error_code ignored;
    std::filesystem::remove_all(directory_, ignored);
  }

  std::string address() const { return "unix:" + directory_ + "/s"; }

  void Restart() {
    Kill();
    Start();
  }

  void RestartWithoutState() {
    Kill();
    std::filesystem::remove_all(directory_);
    std::filesystem::create_directory(directory_);
    std::filesystem::permissions(directory_, std::filesystem::perms::owner_all);
    Start();
  }

 private:
  void Start() {
    std::vector<std::string> words = {
        UNSTICK_EXECUTABLE, "serve",    "--listen",     address(),
        "--state-dir",      directory_, "--chunk-size", "1024"};
    words.insert(words.end(), flags_.begin(), flags_.end());
    std::vector<char*> argv(words.size() + 1);
    for (size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();
    if (posix_spawn(&pid_, argv[0], nullptr, nullptr, argv.data(), environ) !=
        0) {
      std::abort();
    }
  }

  void Kill() const {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  const std::vector<std::string> flags_;
  std::string directory_ = "/tmp/unstick-test-XXXXXX";
  pid_t pid_ = 0;
};

}  // namespace unstick::testing

#endif  // UNSTICK_TESTS_SUPPORT_SIDECAR_PROCESS_H_
