// The parts of a running sidecar that its sessions share.
#ifndef UNSTICK_BRIDGE_SIDECAR_SIDECAR_H_
#define UNSTICK_BRIDGE_SIDECAR_SIDECAR_H_

#include <cstdint>
#include <string>

#include "bridge/device/staging.h"
#include "bridge/sidecar/buffer_server.h"
#include "bridge/sidecar/descriptions.h"
#include "bridge/sidecar/membership.h"
#include "bridge/sidecar/weight_store.h"
#include "bridge/transport/links.h"
#include "unstick/v1/control.pb.h"
#include "unstick/v1/weights.pb.h"

namespace unstick {

// A publisher's ring in host memory has this many slots of one chunk each. On a
// GPU it has one, since the two processes could not work at once anyway.
inline constexpr uint32_t kHostRingSlots = 4;

struct Sidecar {
  v1::Sidecar Describe() const;
  absl::Status ReleaseDevice(const v1::ReleaseDeviceRequest& request,
                             const Cancelled& cancelled) const;

  uint64_t ChunkSize(Location location) const {
    return location == Location::kGpu ? gpu_chunk_size : host_chunk_size;
  }

  // Whether a publisher of this run will find room.
  absl::Status CheckRoom(const std::string& run,
                         const v1::Expected& expected) const;

  // Fills in the message. Clients can map the buffer while the ticket lives.
  absl::StatusOr<BufferServer::Ticket> Share(const SharedBuffer& buffer,
                                             ClientAccess access,
                                             v1::SharedBuffer& message) const;

  std::string id;
  std::string name;  // As it asks to be called.
  std::string gpu_problem;
  std::string buffer_socket;
  uint64_t host_chunk_size;
  uint64_t gpu_chunk_size;
  uint64_t bucket_size;
  double lease_seconds;
  bool stores_slices;  // That it receives. Otherwise they are staged.
  Device& device;
  Staging& staging;
  WeightStore& store;
  BufferServer& buffers;
  Links& links;
  Loans& loans;
  Subscriptions& subscriptions;
  Descriptions& descriptions;
  Membership& membership;
};

// What publishers and subscribers alike say of themselves.
absl::Status CheckClient(uint32_t rank, uint32_t world_size,
                         v1::Transport transport);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_SIDECAR_H_
