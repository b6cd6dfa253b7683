// Decides on each caller, for gRPC and HTTP. Thread-safe.
#ifndef UNSTICK_BRIDGE_ACCESS_GATE_H_
#define UNSTICK_BRIDGE_ACCESS_GATE_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "bridge/access/certificate.h"
#include "bridge/access/options.h"
#include "bridge/access/tokens.h"

namespace unstick {

class Gate {
 public:
  static absl::StatusOr<std::unique_ptr<Gate>> Open(AccessOptions options);

  const AccessOptions& options() const { return options_; }
  // Null for no TLS.
  std::shared_ptr<const Certificate> certificate();

  // Where callers come in, which is needed to find out their user.
  void SetAddresses(std::vector<Address> addresses);

  // Takes up changes to the certificate and to the file of tokens. Call it
  // often, from one thread. Returns true once a change of tokens has stood for
  // a second, and so was not a file that was caught half written.
  bool Refresh(Clock::time_point now = Clock::now());

  // For a caller over TCP, whose address need not be known for kSeeStats.
  // `authorization` is the value of that header.
  absl::Status Check(const Address& caller, std::string_view authorization,
                     Right right);

 private:
  explicit Gate(AccessOptions options) : options_(std::move(options)) {}

  // False if they are as they were.
  absl::StatusOr<bool> TakeTokens();
  absl::Status TakeCertificate();
  bool IsOpen() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckScopes(std::string_view authorization, Right right) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const AccessOptions options_;
  absl::Status certificate_problem_;
  std::optional<std::string> tokens_text_;
  absl::Status tokens_problem_;
  Clock::time_point next_refresh_;
  bool just_changed_ = false;

  Mutex mutex_;
  std::shared_ptr<const Certificate> certificate_ ABSL_GUARDED_BY(mutex_);
  Tokens tokens_ ABSL_GUARDED_BY(mutex_);
  std::vector<Address> addresses_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point next_warning_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ACCESS_GATE_H_
