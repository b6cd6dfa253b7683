// Hands out buffers' file descriptors over Unix sockets, in exchange for
// tickets that clients were given over gRPC, and takes in theirs. It also
// lends buffers to the other sidecars of its host. Thread-safe.
#ifndef UNSTICK_BRIDGE_SIDECAR_BUFFER_SERVER_H_
#define UNSTICK_BRIDGE_SIDECAR_BUFFER_SERVER_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/file.h"
#include "base/mutex.h"
#include "base/status.h"
#include "base/unix_socket.h"

namespace unstick {

// What follows it in a packet is a LoanRequest.
inline constexpr std::string_view kLoanPrefix = "loan:";
inline constexpr size_t kLongestLoanPacket = 8192;

class BufferServer {
 public:
  // Valid until the last copy is destroyed.
  using Ticket = std::shared_ptr<const std::string>;
  // Never null. It is shared, so that it can be sent without the lock.
  using SharedDescriptor = std::shared_ptr<const Descriptor>;
  // Answers a LoanRequest, and does not wait.
  using Lend = std::function<Packet(std::string_view request, int client)>;

  // `sidecar_id` is accepted as a ticket without a descriptor.
  BufferServer(std::string sidecar_id, std::vector<Descriptor> listeners,
               Lend lend);
  ~BufferServer();

  Ticket Offer(Descriptor descriptor) { return Enter(std::move(descriptor)); }

  // A ticket with which a client hands over a descriptor of its own.
  Ticket Expect() { return Enter(Descriptor()); }
  // Not valid if none has come.
  SharedDescriptor Collect(const Ticket& ticket);

 private:
  Ticket Enter(Descriptor descriptor);
  void Serve(const std::stop_token& stop);
  void Answer(int client);

  const std::string sidecar_id_;
  const std::vector<Descriptor> listeners_;
  const Lend lend_;
  Mutex mutex_;
  std::map<std::string, SharedDescriptor> offers_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_BUFFER_SERVER_H_
