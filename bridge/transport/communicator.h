// What a link needs of Gloo or NCCL. After an error it is of no further use,
// and is not shut down: an abort can hang, so its process is ended instead.
#ifndef UNSTICK_BRIDGE_TRANSPORT_COMMUNICATOR_H_
#define UNSTICK_BRIDGE_TRANSPORT_COMMUNICATOR_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "bridge/transport/rules.h"
#include "unstick/v1/link.pb.h"

namespace unstick {

// A sidecar's buffer, mapped for as long as the pointer lives.
using LinkBuffer = std::shared_ptr<std::byte>;

class Communicator {
 public:
  struct Transfer {
    bool send;
    uint32_t peer;
    std::span<std::byte> bytes;
  };
  // From any thread, once the bytes may be reused or read.
  using Done = std::function<void(const absl::Status&)>;

  virtual ~Communicator() = default;

  // What each rank must be told before it can connect to this one.
  virtual absl::StatusOr<std::vector<std::string>> Endpoints() = 0;
  // `endpoints` has what each rank had for this one.
  virtual absl::Status Connect(std::span<const std::string> endpoints) = 0;

  // NCCL's name for the network that it has chosen, if it has said.
  virtual std::string Network() { return ""; }

  virtual absl::StatusOr<LinkBuffer> Map(int fd, uint64_t size,
                                         bool on_gpu) = 0;

  // The transfers of a group go on together. Gloo also lets groups overlap,
  // while NCCL ends one before it begins the next.
  virtual void Carry(std::span<const Transfer> group, Done done) = 0;
};

absl::StatusOr<std::unique_ptr<Communicator>> MakeGlooCommunicator(
    const v1::LinkCommand::Start& start);
absl::StatusOr<std::unique_ptr<Communicator>> MakeNcclCommunicator(
    const v1::LinkCommand::Start& start);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_TRANSPORT_COMMUNICATOR_H_
