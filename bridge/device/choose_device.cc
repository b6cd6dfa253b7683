#include "bridge/device/choose_device.h"

#include <spdlog/spdlog.h>

#include <charconv>

#include "base/text.h"
#include "bridge/device/cpu_device.h"
#include "bridge/device/cuda_device.h"
#include "gpu/readiness.h"

namespace unstick {
namespace {

using DeviceOr = absl::StatusOr<std::unique_ptr<Device>>;

DeviceOr Open(const std::string& name, int threads, double timeout,
              absl::Status& passed_over) {
  if (name == "cpu") return MakeCpuDevice(threads);
  if (name == "auto") {
    DeviceOr first = MakeCudaDevice(0, timeout);
    passed_over = first.status();
    return first.ok() ? std::move(first) : MakeCpuDevice(threads);
  }
  int ordinal = -1;
  const char* end = name.data() + name.size();
  if (!name.starts_with("cuda:") ||
      std::from_chars(name.data() + 5, end, ordinal).ptr != end ||
      ordinal < 0) {
    return Invalid("--device must be auto, cpu or cuda:N, not {}",
                   Quoted(name));
  }
  DeviceOr device = MakeCudaDevice(ordinal, timeout);
  RETURN_IF_ERROR(WithContext("--device " + name, device.status()));
  return device;
}

}  // namespace

absl::StatusOr<ChosenDevice> ChooseDevice(const std::string& name, int threads,
                                          double timeout) {
  absl::Status passed_over;
  ChosenDevice chosen;
  ASSIGN_OR_RETURN(chosen.device, Open(name, threads, timeout, passed_over));
  spdlog::info("device {} ({}){}", chosen.device->Name(),
               chosen.device->KernelName(),
               name != "auto" ? ""
               : passed_over.ok()
                   ? ", the first GPU that this process sees"
                   : ", since no GPU is usable: " + MessageOf(passed_over));
  if (!passed_over.ok() && gpu::HasGpu()) {
    chosen.gpu_problem = Printable(MessageOf(passed_over));
    spdlog::warn(
        "there is a GPU, but this sidecar runs on the CPU: {}. `unstick doctor "
        "--gpu` says more, and --device cpu silences this",
        chosen.gpu_problem);
  }
  return chosen;
}

}  // namespace unstick
