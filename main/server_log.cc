#include "main/server_log.h"

#include <poll.h>
#include <spdlog/cfg/env.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <deque>
#include <memory>
#include <mutex>
#include <string_view>
#include <thread>
#include <utility>

#include "base/mutex.h"

namespace unstick {
namespace {

constexpr size_t kMostWaitingBytes = 1 << 20;

void WriteWhole(std::string_view text) {
  while (!text.empty()) {
    const ssize_t done = write(STDERR_FILENO, text.data(), text.size());
    pollfd room = {STDERR_FILENO, POLLOUT, 0};
    if (done < 0 && errno == EAGAIN) poll(&room, 1, -1);
    if (done < 0 && errno != EAGAIN && errno != EINTR) return;
    if (done > 0) text.remove_prefix(done);
  }
}

class Lines {
 public:
  // It is never destroyed, since its thread may be stuck in a write.
  static Lines& Get() {
    static Lines& lines = *new Lines();
    return lines;
  }

  // Waits that long for it to be written, unless an earlier one has in vain.
  void Add(std::string line, double patience) {
    const MutexLock lock(mutex_);
    if (bytes_ > kMostWaitingBytes) {
      ++dropped_;
      return;
    }
    bytes_ += line.size();
    waiting_.push_back(std::move(line));
    mutex_.NotifyAll();
    if (patience == 0 || stalled_) return;
    const Clock::time_point deadline = After(patience);
    while (bytes_ > 0 && Clock::now() < deadline) mutex_.Wait(deadline);
    stalled_ = bytes_ > 0;
  }

  void Flush(double patience) {
    const MutexLock lock(mutex_);
    const Clock::time_point deadline = After(patience);
    while (bytes_ > 0 && Clock::now() < deadline) mutex_.Wait(deadline);
  }

 private:
  Lines() {
    std::thread([this] {
      for (std::string line;; WriteWhole(line)) line = Next(line.size());
    }).detach();
  }

  std::string Next(size_t written) {
    const MutexLock lock(mutex_);
    bytes_ -= written;
    if (waiting_.empty() && dropped_ > 0) {
      waiting_.push_back(fmt::format(
          "{} lines were left out of this log while nobody read it\n",
          std::exchange(dropped_, 0)));
      bytes_ += waiting_.back().size();
    }
    if (waiting_.empty()) {
      stalled_ = false;
      mutex_.NotifyAll();
    }
    while (waiting_.empty()) mutex_.Wait(After(3600));
    std::string line = std::move(waiting_.front());
    waiting_.pop_front();
    return line;
  }

  Mutex mutex_;
  std::deque<std::string> waiting_ ABSL_GUARDED_BY(mutex_);
  size_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;  // With the line being written.
  uint64_t dropped_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stalled_ ABSL_GUARDED_BY(mutex_) = false;
};

class Sink final : public spdlog::sinks::base_sink<std::mutex> {
  void sink_it_(const spdlog::details::log_msg& message) override {
    spdlog::memory_buf_t text;
    formatter_->format(message, text);
    std::string line(text.data(), text.size());
    const bool serious = message.level >= spdlog::level::warn;
    if (serious && on_terminal_) {
      line.insert(message.color_range_end, "\033[m");
      line.insert(
          message.color_range_start,
          message.level == spdlog::level::warn ? "\033[1;33m" : "\033[1;31m");
    }
    // A warning should be out before the crash or the refusal that may follow.
    Lines::Get().Add(std::move(line), serious ? 0.05 : 0);
  }
  void flush_() override {}

  const bool on_terminal_ = isatty(STDERR_FILENO) != 0;
};

}  // namespace

void StartServerLog() {
  spdlog::set_default_logger(
      std::make_shared<spdlog::logger>("unstick", std::make_shared<Sink>()));
  spdlog::set_pattern("%Y-%m-%d %T.%e %^%l%$ %v");
  spdlog::cfg::load_env_levels();
}

void FinishServerLog(std::string last_words) {
  Lines::Get().Add(std::move(last_words), 0);
  Lines::Get().Flush(2);
}

}  // namespace unstick
