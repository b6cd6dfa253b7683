// Where a sidecar listens: "HOST:PORT" or "unix:PATH".
#ifndef UNSTICK_BASE_ADDRESS_H_
#define UNSTICK_BASE_ADDRESS_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "base/status.h"

namespace unstick {

inline constexpr uint16_t kDefaultPort = 7316;

// A Unix address has a buffer socket beside it, with this after its path.
inline constexpr std::string_view kBufferSocketSuffix = ".fd";

struct Address {
  std::string path;  // Absolute. Empty for TCP.
  std::string host;  // IPv6 in brackets.
  uint16_t port = 0;

  bool is_unix() const { return !path.empty(); }
  bool IsLoopback() const;
  std::string ToString() const;
  // As gRPC takes it, which reads a path as part of a URI.
  std::string ToGrpc() const;
};

absl::StatusOr<Address> ParseAddress(std::string_view text);

// The Unix socket of a default `unstick serve`. Fails if its directory exists
// but others could have put a socket there.
absl::StatusOr<Address> DefaultAddress(std::string_view name = "sidecar");

// gRPC's clients take a comma for the start of another address, however it is
// escaped. For a path that has one, this makes a link to it in the directory of
// the default sockets, and returns that.
absl::StatusOr<Address> DialableAddress(const Address& address);

std::string HostName();

// The numeric address from which this host would reach `host`, or 127.0.0.1 if
// that is this host. It sends nothing.
absl::StatusOr<std::string> LocalAddressToward(const std::string& host);

// The variable's value, or empty.
std::string Environment(const char* name);

}  // namespace unstick

#endif  // UNSTICK_BASE_ADDRESS_H_
