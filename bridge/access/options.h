// How a server is protected.
#ifndef UNSTICK_BRIDGE_ACCESS_OPTIONS_H_
#define UNSTICK_BRIDGE_ACCESS_OPTIONS_H_

#include <cstdint>
#include <string>

#include "base/address.h"

namespace unstick {

struct AccessOptions {
  std::string tls_cert = {};
  std::string tls_key = {};
  std::string tokens_file = {};  // It wins over the next.
  std::string tokens = {};       // The text itself.
  bool insecure = false;  // Allows listening beyond loopback without them.
  uint64_t max_clients = 10'000;

  bool has_tls() const { return !tls_cert.empty(); }
  bool has_tokens() const { return !tokens_file.empty() || !tokens.empty(); }
};

absl::Status CheckAccessOptions(const AccessOptions& options);

// `exposed` completes "anyone who can reach it could ...".
absl::Status CheckExposure(const AccessOptions& options, const Address& address,
                           std::string_view exposed);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ACCESS_OPTIONS_H_
