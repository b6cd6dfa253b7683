// Host memory that can be shared: sealed memfds.
#ifndef UNSTICK_BRIDGE_DEVICE_HOST_MEMORY_H_
#define UNSTICK_BRIDGE_DEVICE_HOST_MEMORY_H_

#include <memory>

#include "bridge/device/device.h"

namespace unstick {

absl::StatusOr<std::unique_ptr<SharedBuffer>> AllocateOnHost(
    uint64_t size, ClientAccess access);

absl::StatusOr<std::unique_ptr<SharedBuffer>> ImportOnHost(int fd,
                                                           uint64_t size);

// The machine's memory, or this control group's limit.
uint64_t HostCapacity();

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_DEVICE_HOST_MEMORY_H_
