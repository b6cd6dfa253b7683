#include "bridge/access/options.h"

namespace unstick {

absl::Status CheckAccessOptions(const AccessOptions& options) {
  if (options.tls_cert.empty() == options.tls_key.empty()) {
    return absl::OkStatus();
  }
  return Invalid("--tls-cert and --tls-key go together");
}

absl::Status CheckExposure(const AccessOptions& options, const Address& address,
                           std::string_view exposed) {
  if (address.IsLoopback() || options.insecure ||
      (options.has_tls() && options.has_tokens())) {
    return absl::OkStatus();
  }
  if (options.has_tokens()) {
    return Refused(
        "tokens would travel to {} unencrypted: give --tls-cert and --tls-key, "
        "or add --insecure if that network is trusted",
        address.ToString());
  }
  return Refused(
      "anyone who can reach {} could {}: give {}--tokens-file, or add "
      "--insecure if that network is trusted",
      address.ToString(), exposed,
      options.has_tls() ? "" : "--tls-cert, --tls-key and ");
}

}  // namespace unstick
