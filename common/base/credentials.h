// What a client or a member shows to a server, and what it trusts of one.
#ifndef UNSTICK_BASE_CREDENTIALS_H_
#define UNSTICK_BASE_CREDENTIALS_H_

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "base/address.h"

namespace unstick {

// What is left empty comes from UNSTICK_TOKEN_FILE, UNSTICK_TOKEN,
// UNSTICK_TLS_CA and UNSTICK_INSECURE. A Unix socket uses none of it.
struct Credentials {
  std::string token = {};
  std::string token_file = {};  // It wins, and is read again for each call.
  std::string tls_ca = {};      // A PEM file of authorities. It turns TLS on.
  bool insecure = false;        // Lets a token leave the host without TLS.
};

// The error does not quote it.
absl::Status CheckToken(std::string_view token);

// A small file of keys or tokens, without a byte order mark.
absl::StatusOr<std::string> ReadSecretFile(const std::string& path);

// Credentials, read and checked for one address.
class Passport {
 public:
  using Warn = std::function<void(const std::string&)>;

  static absl::StatusOr<Passport> For(const Address& address,
                                      Credentials credentials, Warn warn);

  // PEM. Empty for no TLS.
  const std::string& authorities() const { return authorities_; }
  // Empty for none. While its file is bad, the last good one, with a warning.
  std::string Token() const;

 private:
  class TokenFile;

  std::string authorities_;
  std::string token_;
  std::shared_ptr<TokenFile> token_file_;
};

}  // namespace unstick

#endif  // UNSTICK_BASE_CREDENTIALS_H_
