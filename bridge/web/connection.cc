#include "bridge/web/connection.h"

#include <openssl/ssl.h>
#include <sys/socket.h>

#include <algorithm>

namespace unstick::web {
namespace {

// Browsers send along the cookies of every other server on the host.
constexpr size_t kLongestHead = 32 << 10;
constexpr timeval kReadPatience = {10, 0};
constexpr timeval kWritePatience = {30, 0};

// A head that is too long arrives cut off.
class BioStream final : public httplib::Stream {
 public:
  explicit BioStream(BIO* bio) : bio_(bio) {}

  ssize_t read(char* to, size_t size) override {
    if (left_ == 0) return 0;
    const int got = BIO_read(bio_, to, static_cast<int>(std::min(size, left_)));
    left_ -= std::max(got, 0);
    return got;
  }
  ssize_t write(const char* from, size_t size) override {
    size_t written = 0;
    if (BIO_write_ex(bio_, from, size, &written) != 1) return -1;
    return static_cast<ssize_t>(written);
  }
  bool is_readable() const override { return true; }
  bool is_writable() const override { return true; }
  void get_remote_ip_and_port(std::string& /*ip*/,
                              int& /*port*/) const override {}
  void get_local_ip_and_port(std::string& /*ip*/,
                             int& /*port*/) const override {}
  socket_t socket() const override { return 0; }

 private:
  BIO* const bio_;
  size_t left_ = kLongestHead;
};

}  // namespace

Connection::Connection(Descriptor socket, std::shared_ptr<SSL_CTX> tls,
                       Serve serve)
    : socket_(std::move(socket)),
      thread_(&Connection::Run, this, std::move(tls), std::move(serve)) {}

Connection::~Connection() { shutdown(socket_.get(), SHUT_RDWR); }

void Connection::Run(const std::shared_ptr<SSL_CTX>& tls, const Serve& serve) {
  using Bio = std::unique_ptr<BIO, decltype(&BIO_free)>;
  const int fd = socket_.get();
  BIO_socket_nbio(fd, 0);
  setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &kReadPatience, sizeof(timeval));
  setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &kWritePatience, sizeof(timeval));
  const Bio wire(BIO_new_socket(fd, BIO_NOCLOSE), BIO_free);
  const Bio filter(
      tls ? BIO_new_ssl(tls.get(), /*client=*/0) : BIO_new(BIO_f_null()),
      BIO_free);
  const Bio buffer(BIO_new(BIO_f_buffer()), BIO_free);
  if (wire && filter && buffer) {
    BioStream stream(
        BIO_push(buffer.get(), BIO_push(filter.get(), wire.get())));
    serve(stream);
    BIO_flush(buffer.get());
    BIO_ssl_shutdown(buffer.get());
  }
  // Closing with bytes unread would reset the connection, and lose the answer.
  shutdown(fd, SHUT_WR);
  char unread[4096];
  while (recv(fd, unread, sizeof(unread), 0) > 0) {
  }
  ended_ = true;
}

}  // namespace unstick::web
