// A server's certificate and key, for gRPC and HTTP alike.
#ifndef UNSTICK_BRIDGE_ACCESS_CERTIFICATE_H_
#define UNSTICK_BRIDGE_ACCESS_CERTIFICATE_H_

#include <openssl/types.h>

#include <memory>
#include <string>

#include "base/status.h"

namespace unstick {

struct Certificate {
  // Refuses what no client would accept, and names the file.
  static absl::StatusOr<Certificate> Read(const std::string& chain_file,
                                          const std::string& key_file);

  bool HasExpired() const;
  bool IsEarly() const;  // It is not valid yet.

  std::string chain;  // PEM, as is the key.
  std::string key;
  std::shared_ptr<SSL_CTX> context;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ACCESS_CERTIFICATE_H_
