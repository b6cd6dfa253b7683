// Reports both sides' log-probabilities of sampled tokens, for the mismatch
// figures and their alarm.
#ifndef UNSTICK_CLIENTS_CPP_MISMATCH_H_
#define UNSTICK_CLIENTS_CPP_MISMATCH_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "clients/cpp/connection.h"

namespace unstick {

// One sequence's tokens, in host memory.
struct SampledSequence {
  std::span<const float> trainer_log_probs;
  std::span<const float> rollout_log_probs;
  // 0 for a token that does not count. Empty: all count.
  std::span<const uint8_t> mask = {};
  // The version that the engine sampled with. Absent: not known, so that the
  // tokens have no lag and raise no alarm.
  std::optional<uint64_t> rollout_version = {};
  // Its IdentityOf. A version that is not the run's counts as not known.
  v1::VersionIdentity rollout_identity = {};
};

struct MismatchOptions {
  std::string run = {};  // Empty: "default".
  uint64_t trainer_version = 0;
  // At which both sides took their log-probabilities.
  double temperature = 1;
  // A call that repeats an id and a trainer's version counts once. Empty: a new
  // one.
  std::string id = {};
  // For how many seconds it tries again if the connection is lost.
  double retry_timeout = 3;
  // IdentityOf the trainer's version. Not found, if that is not the run's.
  v1::VersionIdentity trainer_identity = {};
};

// Any rank may call it, any number of times: a version's reports are pooled.
absl::Status ReportMismatch(Connection& connection,
                            std::span<const SampledSequence> sequences,
                            const MismatchOptions& options);

}  // namespace unstick

#endif  // UNSTICK_CLIENTS_CPP_MISMATCH_H_
