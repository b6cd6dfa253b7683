// Hands out buffers' file descriptors over Unix sockets, in exchange for
// tickets that clients were given over gRPC, and takes in theirs. Thread-safe.
#ifndef UNSTICK_BRIDGE_SIDECAR_BUFFER_SERVER_H_
#define UNSTICK_BRIDGE_SIDECAR_BUFFER_SERVER_H_

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "base/file.h"
#include "base/status.h"

namespace unstick {

class BufferServer {
 public:
  // Valid until the last copy is destroyed.
  using Ticket = std::shared_ptr<const std::string>;

  // `sidecar_id` is accepted as a ticket without a descriptor.
  BufferServer(std::string sidecar_id, std::vector<Descriptor> listeners);
  ~BufferServer();

  absl::StatusOr<Ticket> Offer(int fd);

  // A ticket with which a client hands over a descriptor of its own.
  Ticket Expect() { return Enter(Descriptor()); }
  // Not valid if none has come.
  Descriptor Collect(const Ticket& ticket);

 private:
  Ticket Enter(Descriptor descriptor);
  void Serve(const std::stop_token& stop);
  void Answer(int client);

  const std::string sidecar_id_;
  const std::vector<Descriptor> listeners_;
  std::mutex mutex_;
  std::map<std::string, Descriptor> offers_;
  std::jthread thread_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_BUFFER_SERVER_H_
