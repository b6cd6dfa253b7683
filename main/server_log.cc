#include "main/server_log.h"

#include <poll.h>
#include <spdlog/cfg/env.h>
#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/sink.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <deque>
#include <memory>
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

  void Add(std::string line) {
    const MutexLock lock(mutex_);
    if (bytes_ > kMostWaitingBytes) {
      ++dropped_;
      return;
    }
    bytes_ += line.size();
    waiting_.push_back(std::move(line));
    mutex_.NotifyAll();
  }

  // Waits a moment for all to be written, unless an earlier wait was in vain.
  void CatchUp() {
    const MutexLock lock(mutex_);
    if (!stalled_) stalled_ = !AwaitWritten(0.05);
  }

  void Flush(double patience) {
    const MutexLock lock(mutex_);
    AwaitWritten(patience);
  }

 private:
  Lines() {
    std::thread([this] {
      for (std::string line;; WriteWhole(line)) line = Next(line.size());
    }).detach();
  }

  bool AwaitWritten(double patience) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return mutex_.Await(After(patience), [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(
                                             mutex_) { return bytes_ == 0; });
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
    mutex_.Await([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return !waiting_.empty();
    });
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

// It only queues a line, so that one may be logged under any lock.
class Sink final : public spdlog::sinks::sink {
  void log(const spdlog::details::log_msg& message) override {
    const MutexLock lock(mutex_);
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
    Lines::Get().Add(std::move(line));
    // A warning should be out before the crash or the refusal that may follow.
    if (serious) Mutex::OutsideLocks([] { Lines::Get().CatchUp(); });
  }
  void flush() override {}
  void set_pattern(const std::string& pattern) override {
    set_formatter(std::make_unique<spdlog::pattern_formatter>(pattern));
  }
  void set_formatter(std::unique_ptr<spdlog::formatter> formatter) override {
    const MutexLock lock(mutex_);
    formatter_ = std::move(formatter);
  }

  const bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  Mutex mutex_;
  std::unique_ptr<spdlog::formatter> formatter_ ABSL_GUARDED_BY(mutex_) =
      std::make_unique<spdlog::pattern_formatter>();
};

}  // namespace

void StartServerLog() {
  spdlog::set_default_logger(
      std::make_shared<spdlog::logger>("unstick", std::make_shared<Sink>()));
  spdlog::set_pattern("%Y-%m-%d %T.%e %^%l%$ %v");
  spdlog::cfg::load_env_levels();
}

void FinishServerLog(std::string last_words) {
  Lines::Get().Add(std::move(last_words));
  Lines::Get().Flush(2);
}

}  // namespace unstick
