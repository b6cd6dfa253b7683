// Accepts the connections for gRPC and HTTP. The libraries' own listeners stop
// for good once descriptors have run out. Thread-safe after Start.
#ifndef UNSTICK_BRIDGE_ACCESS_ACCEPTOR_H_
#define UNSTICK_BRIDGE_ACCESS_ACCEPTOR_H_

#include <functional>
#include <optional>
#include <thread>
#include <vector>

#include "base/address.h"
#include "base/file.h"
#include "base/wait.h"

namespace unstick {

// After this long with no answer, a client's host counts as gone.
inline constexpr int kSilentClientMilliseconds = 600'000;

class Acceptor {
 public:
  // Takes over the connection's descriptor.
  using Take = std::function<void(const Address& at, int connection)>;

  struct Options {
    bool both_families = true;      // At a wildcard address.
    bool spare_descriptors = true;  // Refuses clients before they run out.
  };

  explicit Acceptor(Options options) : options_(options) {}
  ~Acceptor() { Stop(); }

  // Fills in the port, if that is 0.
  absl::Status Listen(Address& address);
  void Start(Take take);
  // No call of `take` follows, and the sockets refuse.
  void Stop();

  // Why a client could not connect now.
  absl::Status Health() const;

 private:
  struct Socket {
    Address address;
    Descriptor fd;
    std::optional<FileId> file = {};  // Of a Unix socket.
  };

  absl::Status ListenOnTcp(Address& address);
  void Serve(const std::stop_token& stop, const Take& take);
  void Accept(const Socket& socket, const Take& take);

  const Options options_;
  std::vector<Socket> sockets_;
  Clock::time_point next_warning_;
  std::jthread thread_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ACCESS_ACCEPTOR_H_
