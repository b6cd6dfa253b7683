#include "bridge/web/wire.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <algorithm>

namespace unstick::web {

Wire::Wire(Descriptor socket, SSL_CTX* tls) : socket_(std::move(socket)) {
  if (tls == nullptr) return;
  tls_.reset(SSL_new(tls), SSL_free);
  if (tls_ == nullptr || SSL_set_fd(tls_.get(), socket_.get()) != 1) {
    tls_ = nullptr;
    socket_ = Descriptor();  // It must not go on in the clear.
    return;
  }
  SSL_set_accept_state(tls_.get());
}

std::optional<size_t> Wire::Read(std::span<char, kReadSize> to) {
  events_ = POLLIN;
  if (tls_ != nullptr) return OfTls(SSL_read(tls_.get(), to.data(), kReadSize));
  return OfSocket(recv(socket_.get(), to.data(), to.size(), 0));
}

std::optional<size_t> Wire::Write(std::string_view from) {
  events_ = POLLOUT;
  if (from.empty()) return 0;
  if (tls_ == nullptr) {
    return OfSocket(
        send(socket_.get(), from.data(), from.size(), MSG_NOSIGNAL));
  }
  const auto size = static_cast<int>(std::min<size_t>(from.size(), 1 << 20));
  return OfTls(SSL_write(tls_.get(), from.data(), size));
}

void Wire::EndWriting() {
  if (tls_ != nullptr) SSL_shutdown(tls_.get());
  ERR_clear_error();
  tls_ = nullptr;
  events_ = POLLIN;
  shutdown(socket_.get(), SHUT_WR);
}

std::optional<size_t> Wire::OfSocket(ssize_t result) {
  if (result > 0) return result;
  if (result < 0 && errno == EAGAIN) return 0;
  return std::nullopt;
}

std::optional<size_t> Wire::OfTls(int result) {
  if (result > 0) return result;
  const int why = SSL_get_error(tls_.get(), result);
  ERR_clear_error();  // Or the next client would be taken to have failed.
  if (why != SSL_ERROR_WANT_READ && why != SSL_ERROR_WANT_WRITE) {
    return std::nullopt;
  }
  events_ = why == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT;
  return 0;
}

}  // namespace unstick::web
