// The parts of a running sidecar that its sessions share.
#ifndef UNSTICK_BRIDGE_SIDECAR_SIDECAR_H_
#define UNSTICK_BRIDGE_SIDECAR_SIDECAR_H_

#include <cstdint>
#include <string>

#include "bridge/coordinator/coordinator.h"
#include "bridge/device/device.h"
#include "bridge/sidecar/buffer_server.h"
#include "bridge/sidecar/weight_store.h"
#include "model/limits.h"

namespace unstick {

// A publisher's ring has this many slots of one chunk each.
inline constexpr uint32_t kRingSlots = 4;

struct Sidecar {
  std::string id;
  std::string buffer_socket;
  uint64_t chunk_size;
  double lease_seconds;
  Device& device;
  WeightStore& store;
  BufferServer& buffers;
  Coordinator& coordinator;
};

// What publishers and subscribers alike say of themselves.
inline absl::Status CheckClient(uint32_t rank, uint32_t world_size,
                                v1::Transport transport) {
  if (world_size < 1 || world_size > kMaxWorldSize) {
    return Invalid("world_size must be from 1 to {}, not {}", kMaxWorldSize,
                   world_size);
  }
  if (rank >= world_size) {
    return Invalid("rank {} is not below the world size {}", rank, world_size);
  }
  if (transport != v1::TRANSPORT_SHARED && transport != v1::TRANSPORT_STREAM) {
    return Invalid("the transport must be shared or stream");
  }
  return absl::OkStatus();
}

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_SIDECAR_H_
