#include "clients/cli/console.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "base/text.h"

namespace unstick::cli {

ConnectOptions ConnectOptionsOf(const Arguments& arguments) {
  ConnectOptions options = {.address = arguments.address};
  if (arguments.transport == "shared") options.transport = v1::TRANSPORT_SHARED;
  if (arguments.transport == "stream") options.transport = v1::TRANSPORT_STREAM;
  return options;
}

absl::StatusOr<std::unique_ptr<Connection>> Connect(const Arguments& arguments,
                                                    double timeout) {
  ConnectOptions options = ConnectOptionsOf(arguments);
  options.timeout = timeout;
  return Connection::Open(options);
}

v1::Detail DetailOf(const Arguments& arguments) {
  if (arguments.layers) return v1::DETAIL_LAYERS;
  return arguments.tensors || arguments.worst > 0 ? v1::DETAIL_TENSORS
                                                  : v1::DETAIL_UNSPECIFIED;
}

absl::Status Print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() ||
      std::fflush(stdout) != 0) {
    return SystemError("cannot write to", "standard output");
  }
  return absl::OkStatus();
}

Progress::Progress(std::string label, uint64_t total_bytes)
    : label_(std::move(label)), on_terminal_(isatty(STDERR_FILENO) != 0) {
  Restart(total_bytes);
}

void Progress::Restart(uint64_t total_bytes) {
  total_ = total_bytes;
  done_ = 0;
  start_ = Clock::now();
  next_draw_ = After(0.1);
}

void Progress::Advance(uint64_t bytes) {
  done_ = std::min(total_, done_ + bytes);
  if (!on_terminal_ || total_ == 0 || Clock::now() < next_draw_) return;
  next_draw_ = After(0.1);
  drawn_ = true;
  constexpr size_t kWidth = 24;
  const double share = static_cast<double>(done_) / static_cast<double>(total_);
  const double rate = static_cast<double>(done_) / SecondsSince(start_);
  const std::string line =
      fmt::format("\r{} [{:<{}}] {:3.0f}% of {}, {}/s\x1b[K", label_,
                  std::string(static_cast<size_t>(share * kWidth), '#'), kWidth,
                  100 * share, FormatBytes(total_),
                  FormatBytes(static_cast<uint64_t>(rate)));
  std::fputs(line.c_str(), stderr);
}

void Progress::Erase() {
  if (std::exchange(drawn_, false)) std::fputs("\r\x1b[K", stderr);
}

}  // namespace unstick::cli
