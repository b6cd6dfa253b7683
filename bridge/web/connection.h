// One HTTP client, served on a thread of its own. httplib's own connections
// read heads of any size, and cannot be hung up on.
#ifndef UNSTICK_BRIDGE_WEB_CONNECTION_H_
#define UNSTICK_BRIDGE_WEB_CONNECTION_H_

#include <httplib.h>
#include <openssl/types.h>

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "base/file.h"

namespace unstick::web {

class Connection {
 public:
  using Serve = std::function<void(httplib::Stream&)>;

  // `tls` may be null.
  Connection(Descriptor socket, std::shared_ptr<SSL_CTX> tls, Serve serve);
  // Hangs up, and waits for `serve` to return.
  ~Connection();

  bool ended() const { return ended_; }

 private:
  void Run(const std::shared_ptr<SSL_CTX>& tls, const Serve& serve);

  const Descriptor socket_;
  std::atomic<bool> ended_ = false;
  std::jthread thread_;
};

}  // namespace unstick::web

#endif  // UNSTICK_BRIDGE_WEB_CONNECTION_H_
