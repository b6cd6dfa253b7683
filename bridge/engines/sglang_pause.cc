#include "bridge/engines/sglang_pause.h"

#include <absl/strings/match.h>

#include <array>
#include <atomic>
#include <nlohmann/json.hpp>
#include <thread>

namespace unstick {
namespace {

absl::Status PauseIn(const Http& http, const char* mode) {
  return http.Post("/pause_generation", {{"mode", mode}}).status();
}

// Unless the server is paused, a weight update waits for the running requests
// and holds back new ones. This one is then refused, and changes nothing.
absl::Status AwaitIdle(const Http& http) {
  const absl::Status status =
      http.Post("/plugin_weight_update",
                {{"handler", "unstick-drain"}, {"payload", Json::object()}})
          .status();
  if (absl::IsDeadlineExceeded(status)) {
    return TimedOut(
        "its running requests did not finish in time: give a longer --timeout, "
        "or --in-flight keep or abort");
  }
  return IsAnswer(status, 400) ? absl::OkStatus() : status;
}

// Requests are let in whenever no update waits, so this keeps some waiting.
class Turnstile {
 public:
  explicit Turnstile(const Http& http)
      : http_(http.Until([this] { return open_.load(); })) {
    for (std::jthread& thread : threads_) {
      thread = std::jthread([this] {
        while (AwaitIdle(http_).ok()) continue;
      });
    }
  }
  ~Turnstile() { open_ = true; }

 private:
  std::atomic<bool> open_ = false;
  const Http http_;
  std::array<std::jthread, 3> threads_;
};

}  // namespace

absl::Status SglangPause::Begin(v1::InFlight in_flight) const {
  // Retracted requests compute their context again, with the new weights.
  if (in_flight == v1::IN_FLIGHT_KEEP) return PauseIn(http_, "retract");
  return in_flight == v1::IN_FLIGHT_ABORT ? PauseIn(http_, "abort") : Drain();
}

absl::Status SglangPause::Drain() const {
  const Clock::time_point deadline = After(timeout_);
  ASSIGN_OR_RETURN(const bool paused, SglangIsPaused(http_));
  const Turnstile turnstile(http_);
  do {
    RETURN_IF_ERROR(AwaitIdle(http_));
    RETURN_IF_ERROR(PauseIn(http_, "in_place"));
    // It is refused if a request slipped in and has begun.
    absl::Status flushed = http_.Post("/flush_cache").status();
    if (!IsAnswer(flushed, 400)) return flushed;
    if (paused) {
      // Its weights may be half loaded, so it is not for us to let it go on.
      return Refused(
          "it was already paused with requests under way, which cannot drain: "
          "POST /continue_generation to it, or give --in-flight keep or abort");
    }
    RETURN_IF_ERROR(http_.Post("/continue_generation").status());
  } while (Clock::now() < deadline);
  return TimedOut("waited {} s for it to have no request under way", timeout_);
}

const PauseTest& SglangPauseTest() {
  static constexpr PauseTest kTest = {
      "/ready", [](const absl::StatusOr<Json>& ready) -> absl::StatusOr<bool> {
        if (IsAnswer(ready.status(), 503)) return true;
        RETURN_IF_ERROR(ready.status());
        return false;
      }};
  return kTest;
}

absl::StatusOr<bool> SglangIsPaused(const Http& http) {
  return SglangPauseTest().read(http.Get(SglangPauseTest().path));
}

bool IsAnswer(const absl::Status& status, int code) {
  return absl::IsInternal(status) &&
         absl::StrContains(status.message(), fmt::format(" with {}:", code));
}

}  // namespace unstick
