// The meaning of --device.
#ifndef UNSTICK_BRIDGE_DEVICE_CHOOSE_DEVICE_H_
#define UNSTICK_BRIDGE_DEVICE_CHOOSE_DEVICE_H_

#include <memory>
#include <string>

#include "bridge/device/device.h"

namespace unstick {

struct ChosenDevice {
  std::unique_ptr<Device> device;
  std::string gpu_problem = {};  // Why "auto" passed over a GPU that is there.
};

// "auto", "cpu" or "cuda:N". It logs the choice, and for "auto" the reason.
absl::StatusOr<ChosenDevice> ChooseDevice(const std::string& name, int threads,
                                          double timeout);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_DEVICE_CHOOSE_DEVICE_H_
