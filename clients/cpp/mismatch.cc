#include "clients/cpp/mismatch.h"

#include <chrono>
#include <thread>

#include "base/text.h"
#include "base/wait.h"
#include "model/names.h"
#include "unstick/v1/stats.pb.h"

namespace unstick {
namespace {

// A request has whole sequences, and ends with the one that reaches this.
constexpr int kTokensPerRequest = 1 << 20;
constexpr std::chrono::milliseconds kRetryPause(100);

absl::Status Check(const SampledSequence& sequence, size_t number) {
  const size_t length = sequence.trainer_log_probs.size();
  if (sequence.rollout_log_probs.size() != length) {
    return Invalid(
        "sequence {} has {} log-probabilities of the trainer, but {} of the "
        "rollout",
        number, length, sequence.rollout_log_probs.size());
  }
  if (!sequence.mask.empty() && sequence.mask.size() != length) {
    return Invalid("sequence {} has {}, but a mask of {}", number,
                   Counted(length, "token"), sequence.mask.size());
  }
  if (sequence.rollout_version == uint64_t{0}) {
    return Invalid("the rollout version of sequence {} must be 1 or more",
                   number);
  }
  return absl::OkStatus();
}

void Append(const SampledSequence& sequence,
            v1::ReportMismatchRequest& request) {
  uint32_t length = 0;
  for (size_t i = 0; i < sequence.trainer_log_probs.size(); ++i) {
    if (!sequence.mask.empty() && sequence.mask[i] == 0) continue;
    request.add_trainer_log_probs(sequence.trainer_log_probs[i]);
    request.add_rollout_log_probs(sequence.rollout_log_probs[i]);
    ++length;
  }
  request.add_lengths(length);
  request.add_rollout_versions(sequence.rollout_version.value_or(0));
  *request.add_rollout_identities() = sequence.rollout_identity;
}

absl::Status Send(Connection& connection,
                  const v1::ReportMismatchRequest& request, double timeout) {
  absl::Status status = connection.ReportMismatch(request).status();
  const Clock::time_point deadline = After(timeout);
  while (absl::IsUnavailable(status) && Clock::now() < deadline) {
    std::this_thread::sleep_for(kRetryPause);
    status = connection.ReportMismatch(request).status();
  }
  return status;
}

}  // namespace

absl::Status ReportMismatch(Connection& connection,
                            std::span<const SampledSequence> sequences,
                            const MismatchOptions& options) {
  ASSIGN_OR_RETURN(const std::string run, RunName(options.run));
  RETURN_IF_ERROR(CheckSeconds("the retry timeout", options.retry_timeout));
  const std::string id = options.id.empty() ? RandomId() : options.id;
  RETURN_IF_ERROR(CheckName("report id", id));
  for (size_t i = 0; i < sequences.size(); ++i) {
    RETURN_IF_ERROR(Check(sequences[i], i));
  }
  for (size_t part = 0, next = 0; part == 0 || next < sequences.size();
       ++part) {
    v1::ReportMismatchRequest request;
    request.set_run(run);
    request.set_id(fmt::format("{}/{}", id, part));
    request.set_trainer_version(options.trainer_version);
    *request.mutable_trainer_identity() = options.trainer_identity;
    request.set_temperature(options.temperature);
    while (next < sequences.size() &&
           request.trainer_log_probs_size() < kTokensPerRequest) {
      Append(sequences[next++], request);
    }
    RETURN_IF_ERROR(Send(connection, request, options.retry_timeout));
  }
  return absl::OkStatus();
}

}  // namespace unstick
