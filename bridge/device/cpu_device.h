// Host memory as a device: sealed memfds and the Highway kernels.
#ifndef UNSTICK_BRIDGE_DEVICE_CPU_DEVICE_H_
#define UNSTICK_BRIDGE_DEVICE_CPU_DEVICE_H_

#include <memory>

#include "bridge/device/device.h"

namespace unstick {

// 0 threads means the default.
absl::StatusOr<std::unique_ptr<Device>> MakeCpuDevice(int threads);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_DEVICE_CPU_DEVICE_H_
