// One client's socket, with TLS or without. Nothing here waits.
#ifndef UNSTICK_BRIDGE_WEB_WIRE_H_
#define UNSTICK_BRIDGE_WEB_WIRE_H_

#include <openssl/types.h>
#include <poll.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "base/file.h"

namespace unstick::web {

class Wire {
 public:
  // The most that TLS holds back, where poll() would not see it.
  static constexpr size_t kReadSize = 16 << 10;

  // `tls` may be null.
  Wire(Descriptor socket, SSL_CTX* tls);

  // What the last read or write waits for.
  pollfd awaited() const { return {socket_.get(), events_, 0}; }

  // How many bytes moved, which may be 0. Nothing once the client has gone.
  std::optional<size_t> Read(std::span<char, kReadSize> to);
  std::optional<size_t> Write(std::string_view from);

  // Later reads are only for draining.
  void EndWriting();

 private:
  static std::optional<size_t> OfSocket(ssize_t result);
  std::optional<size_t> OfTls(int result);

  Descriptor socket_;
  std::shared_ptr<SSL> tls_;
  int16_t events_ = POLLIN;
};

}  // namespace unstick::web

#endif  // UNSTICK_BRIDGE_WEB_WIRE_H_
