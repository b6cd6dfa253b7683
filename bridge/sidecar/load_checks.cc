#include "bridge/sidecar/load_checks.h"

#include "base/text.h"
#include "base/wait.h"
#include "model/work_limits.h"
#include "proto/convert.h"
#include "proto/sync_words.h"

namespace unstick {

absl::StatusOr<std::vector<bool>> WrongSlices(
    const v1::Acknowledge& acknowledge, const Slices& slices) {
  RETURN_IF_ERROR(CheckSeconds("verify_seconds", acknowledge.verify_seconds()));
  const v1::Verification verification = acknowledge.verification();
  if (verification != v1::VERIFICATION_READ_BACK && slices.trusted_any()) {
    return Invalid(
        "a load that skips tensors or takes deltas must be verified by "
        "read-back");
  }
  if (verification == v1::VERIFICATION_UNVERIFIED) return std::vector<bool>();
  if (verification != v1::VERIFICATION_READ_BACK &&
      verification != v1::VERIFICATION_RECEIVED) {
    return Invalid("Acknowledge must say how the load was verified");
  }
  ASSIGN_OR_RETURN(
      const auto reported,
      FromBytes<Digest>(acknowledge.digests(), slices.count(), "digests"));
  return slices.Mismatches(reported);
}

absl::Status CheckLoadReport(const v1::LoadReport& report,
                             std::optional<uint64_t> last_part) {
  // The coordinator keeps it, and shows its error in every status.
  constexpr uint64_t kMaxReportBytes = uint64_t{32} << 20;
  constexpr uint64_t kMaxReportErrorBytes = uint64_t{1} << 20;
  RETURN_IF_ERROR(
      CheckCount(report.ByteSizeLong(), "bytes of a report", kMaxReportBytes));
  RETURN_IF_ERROR(CheckCount(report.error().size(), "bytes of a report's error",
                             kMaxReportErrorBytes));
  // A rank that has reconnected still holds what it loaded before.
  if (report.version() != 0 &&
      report.version() != last_part.value_or(report.version())) {
    return Refused("version {} is reported, but was not the last one loaded",
                   report.version());
  }
  return absl::OkStatus();
}

void ShowLoadReport(const v1::LoadReport& report,
                    v1::SubscriberStatus& status) {
  *status.mutable_report() = report;
  // A rank may also find that for itself, in what its loader has written.
  // Clients of the first release have no field for it, and start with the
  // words.
  const bool says_so = report.error().starts_with(kWrongWeights);
  if (report.wrong_weights() || says_so) {
    status.mutable_report()->set_wrong_weights(true);
    status.set_wrong_weights(Printable(
        report.error().substr(says_so ? sizeof(kWrongWeights) - 1 : 0)));
  }
  status.set_held(report.version());
  status.set_held_step(report.step());
  status.set_tensors(report.read_back() + report.received_size());
  status.set_verification(report.version() == 0 ? v1::VERIFICATION_UNVERIFIED
                          : report.received().empty()
                              ? v1::VERIFICATION_READ_BACK
                              : v1::VERIFICATION_RECEIVED);
}

}  // namespace unstick
