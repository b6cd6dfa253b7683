#include "gpu/nccl_log.h"

#include <absl/strings/ascii.h>
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <thread>

#include "base/address.h"
#include "base/mutex.h"
#include "base/text.h"

namespace unstick::gpu {
namespace {

// From the end of `before` up to `after`, or to the end of the line.
std::string Between(std::string_view line, std::string_view before,
                    std::string_view after) {
  const size_t start = line.find(before);
  if (start == std::string_view::npos) return "";
  line.remove_prefix(start + before.size());
  return Printable(std::string(absl::StripAsciiWhitespace(
      std::string(line.substr(0, line.find(after))))));
}

class Log {
 public:
  Log(int pipe, bool shows_all) : pipe_(pipe), shows_all_(shows_all) {}

  NcclNetwork Read() {
    const MutexLock lock(reading_);
    char bytes[4096];
    for (ssize_t size = 0; (size = read(pipe_, bytes, sizeof(bytes))) > 0;)
      unread_.append(bytes, size);
    for (size_t end = 0; (end = unread_.find('\n')) != std::string::npos;) {
      Take(unread_.substr(0, end + 1));
      unread_.erase(0, end + 1);
    }
    return network_;
  }

  [[noreturn]] void Follow() {
    for (pollfd more = {pipe_, POLLIN, 0};; poll(&more, 1, -1)) Read();
  }

 private:
  void Take(const std::string& line) ABSL_EXCLUSIVE_LOCKS_REQUIRED(reading_) {
    if (shows_all_ || line.find(" NCCL WARN ") != std::string::npos)
      std::fputs(line.c_str(), stderr);
    if (network_.name.empty())
      network_.name = Between(line, " NCCL INFO Using network ", "\n");
    if (network_.devices.empty())
      network_.devices = Between(line, " NCCL INFO NET/IB : Using ", ";");
  }

  const int pipe_;
  const bool shows_all_;
  Mutex reading_;  // Turns on the pipe, so that its lines stay in order.
  std::string unread_ ABSL_GUARDED_BY(reading_);
  NcclNetwork network_ ABSL_GUARDED_BY(reading_);
};

// NCCL's threads write to it until the process ends.
Log* the_log = nullptr;

}  // namespace

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment
// yet.
void FollowNcclLog() {
  int ends[2];
  if (!Environment("NCCL_DEBUG_FILE").empty() || pipe2(ends, O_CLOEXEC) != 0)
    return;
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  const std::string level = absl::AsciiStrToUpper(Environment("NCCL_DEBUG"));
  const bool shows_all = level == "INFO" || level == "TRACE";
  if (!shows_all) {
    setenv("NCCL_DEBUG", "INFO", /*replace=*/1);
    setenv("NCCL_DEBUG_SUBSYS", "INIT", /*replace=*/1);
  }
  setenv("NCCL_DEBUG_FILE", fmt::format("/proc/self/fd/{}", ends[1]).c_str(),
         /*replace=*/1);
  the_log = new Log(ends[0], shows_all);
  std::thread(&Log::Follow, the_log).detach();
}
// NOLINTEND(concurrency-mt-unsafe)

NcclNetwork ReadNcclLog() {
  return the_log != nullptr ? the_log->Read() : NcclNetwork();
}

}  // namespace unstick::gpu
