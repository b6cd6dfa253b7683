// A TCP port at which each connection sends the head of one HTTP request, and
// gets one answer. One thread serves them all and waits for none, so slow
// clients hold up neither other clients nor the end. httplib's own loop gives
// each client a thread for as long as it likes, and reads heads of any size.
#ifndef UNSTICK_BRIDGE_WEB_LISTENER_H_
#define UNSTICK_BRIDGE_WEB_LISTENER_H_

#include <functional>
#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include "base/address.h"
#include "base/file.h"
#include "base/wait.h"
#include "bridge/web/wire.h"

namespace unstick::web {

class Listener {
 public:
  // A head that is too long arrives cut off.
  using Answer = std::function<std::string(std::string_view head)>;

  // For each connection. Null for no TLS.
  using Tls = std::function<std::shared_ptr<SSL_CTX>()>;

  static absl::StatusOr<std::unique_ptr<Listener>> Start(Address address,
                                                         Tls tls,
                                                         Answer answer);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  // With the real port, if 0 was asked for.
  const Address& address() const { return address_; }

 private:
  struct Client {
    // Closing with bytes unread would reset the connection, and lose the
    // answer. So the rest of a request is drained.
    enum class Phase : uint8_t { kReading, kWriting, kDraining };

    Wire wire;
    Clock::time_point deadline;
    Phase phase = Phase::kReading;
    std::string bytes = {};  // The head, and then the answer.
    size_t sent = 0;
  };

  Listener(Address address, Tls tls, Answer answer)
      : address_(std::move(address)),
        tls_(std::move(tls)),
        answer_(std::move(answer)) {}

  absl::Status Bind();
  void Serve(const std::stop_token& stop);
  void Accept();
  // These return whether the client stays.
  bool Read(Client& client);
  static bool Write(Client& client);

  Address address_;
  const Tls tls_;
  const Answer answer_;
  Descriptor socket_;
  Descriptor wake_;
  std::list<Client> clients_;  // Oldest first.
  std::jthread thread_;
};

}  // namespace unstick::web

#endif  // UNSTICK_BRIDGE_WEB_LISTENER_H_
