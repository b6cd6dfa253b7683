// Brings an SGLang server to a halt. It can abort or keep running requests by
// itself. A drain has to be built from its other routes.
#ifndef UNSTICK_BRIDGE_ENGINES_SGLANG_PAUSE_H_
#define UNSTICK_BRIDGE_ENGINES_SGLANG_PAUSE_H_

#include "bridge/engines/http.h"
#include "unstick/v1/engines.pb.h"

namespace unstick {

class SglangPause {
 public:
  // `timeout` bounds a drain. `http` must outlive this.
  SglangPause(const Http& http, double timeout)
      : http_(http), timeout_(timeout) {}

  // New requests then wait until /continue_generation.
  absl::Status Begin(v1::InFlight in_flight) const;

 private:
  absl::Status Drain() const;

  const Http& http_;
  const double timeout_;
};

// Also true while it starts, or after it has failed a health check.
absl::StatusOr<bool> SglangIsPaused(const Http& http);
const PauseTest& SglangPauseTest();

// Whether `status` stands for an answer with this HTTP code. SGLang tells much
// of its state through codes that are otherwise errors.
bool IsAnswer(const absl::Status& status, int code);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_SGLANG_PAUSE_H_
