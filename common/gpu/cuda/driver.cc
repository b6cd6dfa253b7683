#include "gpu/cuda/driver.h"

#include <dlfcn.h>

#include <filesystem>

#include "base/address.h"
#include "base/library.h"
#include "base/text.h"
#include "gpu/gpu.h"

namespace unstick::gpu {
namespace {

Driver driver;

std::string DriverPath() {
  const std::string path = Environment("UNSTICK_CUDA_DRIVER");
  return path.empty() ? "libcuda.so.1" : path;
}

// The table alone. Most of its calls also need LoadDriver.
absl::Status FillTable() {
  static const auto* const filled = new absl::Status([] {
    Library library(DriverPath());
#define UNSTICK_TEXT(name) #name
#define UNSTICK_BIND(name) library.Bind(UNSTICK_TEXT(name), driver.name);
    UNSTICK_CUDA_CALLS(UNSTICK_BIND)
    return WithContext("no NVIDIA driver", library.status());
  }());
  return *filled;
}

std::string UuidText(const CUuuid& uuid, bool mig) {
  std::string text = mig ? "MIG" : "GPU";
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || (i >= 4 && i <= 10 && i % 2 == 0)) text += '-';
    text += fmt::format("{:02x}", static_cast<uint8_t>(uuid.bytes[i]));
  }
  return text;
}

absl::StatusOr<int> AttributeOf(CUdevice device, CUdevice_attribute which) {
  int value = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuDeviceGetAttribute, &value, which, device));
  return value;
}

bool IsUnderMps(CUdevice device) {
  // CU_DEVICE_ATTRIBUTE_MPS_ENABLED, which drivers know from CUDA 12.3 on.
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange)
  const auto said = AttributeOf(device, static_cast<CUdevice_attribute>(133));
  if (said.ok()) return *said != 0;
  const std::string pipes = Environment("CUDA_MPS_PIPE_DIRECTORY");
  std::error_code unreadable;
  return std::filesystem::exists(
      (pipes.empty() ? "/tmp/nvidia-mps" : pipes) + "/control", unreadable);
}

}  // namespace

absl::Status LoadDriver() {
  static const auto* const loaded =
      new absl::Status(FillTable().ok() ? CUDA_CALL(cuInit, 0) : FillTable());
  return *loaded;
}

const Driver& TheDriver() { return driver; }

absl::Status StatusOf(const char* call, CUresult result) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* text = nullptr;
  driver.cuGetErrorString(result, &text);
  return {result == CUDA_ERROR_OUT_OF_MEMORY
              ? absl::StatusCode::kResourceExhausted
          : result == CUDA_ERROR_NO_DEVICE ? absl::StatusCode::kNotFound
                                           : absl::StatusCode::kInternal,
          fmt::format("{}: {} (CUDA error {})", call,
                      text != nullptr ? text : "unknown",
                      static_cast<int>(result))};
}

absl::StatusOr<int> CountCards() {
  RETURN_IF_ERROR(LoadDriver());
  int count = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuDeviceGetCount, &count));
  return count;
}

absl::StatusOr<Card> CardOf(int ordinal) {
  ASSIGN_OR_RETURN(const int count, CountCards());
  if (ordinal < 0 || ordinal >= count) {
    return Refused("there is no GPU {}: this process sees {}", ordinal,
                   Counted(count, "GPU"));
  }
  CUdevice device = 0;
  char name[256] = {};
  CUuuid uuid = {};
  size_t memory = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuDeviceGet, &device, ordinal));
  RETURN_IF_ERROR(CUDA_CALL(cuDeviceGetName, name, sizeof(name) - 1, device));
  RETURN_IF_ERROR(CUDA_CALL(cuDeviceGetUuid_v2, &uuid, device));
  RETURN_IF_ERROR(CUDA_CALL(cuDeviceTotalMem, &memory, device));
  ASSIGN_OR_RETURN(
      const int major,
      AttributeOf(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR));
  ASSIGN_OR_RETURN(
      const int minor,
      AttributeOf(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  ASSIGN_OR_RETURN(const int mode,
                   AttributeOf(device, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE));
  // As in "NVIDIA A100-SXM4-40GB MIG 1g.5gb".
  const bool mig = std::string_view(name).find(" MIG ") != std::string::npos;
  return Card{ordinal,
              name,
              UuidText(uuid, mig),
              memory,
              10 * major + minor,
              mode == CU_COMPUTEMODE_DEFAULT      ? ComputeMode::kDefault
              : mode == CU_COMPUTEMODE_PROHIBITED ? ComputeMode::kProhibited
                                                  : ComputeMode::kExclusive,
              mig,
              IsUnderMps(device)};
}

absl::StatusOr<int> DriverVersion() {
  RETURN_IF_ERROR(FillTable());
  int version = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuDriverGetVersion, &version));
  return version;
}

int BuildVersion() { return CUDA_VERSION; }

absl::StatusOr<bool> CanReadPeer(int ordinal, int peer) {
  RETURN_IF_ERROR(LoadDriver());
  CUdevice own = 0;
  CUdevice other = 0;
  int can = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuDeviceGet, &own, ordinal));
  RETURN_IF_ERROR(CUDA_CALL(cuDeviceGet, &other, peer));
  RETURN_IF_ERROR(CUDA_CALL(cuDeviceCanAccessPeer, &can, own, other));
  return can != 0;
}

std::vector<int> PinnedFor(std::span<const void* const> pointers) {
  std::vector<int> gpus(pointers.size(), kHost);
  if (pointers.empty() ||
      dlopen(DriverPath().c_str(), RTLD_NOW | RTLD_NOLOAD) == nullptr ||
      !FillTable().ok())
    return gpus;
  for (size_t i = 0; i < pointers.size(); ++i) {
    int ordinal = 0;
    const CUresult result = driver.cuPointerGetAttribute(
        &ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, AddressOf(pointers[i]));
    if (result == CUDA_SUCCESS) {
      gpus[i] = ordinal;
    } else if (result != CUDA_ERROR_INVALID_VALUE) {
      break;  // The driver has not been started, or has no GPU.
    }
  }
  return gpus;
}

absl::StatusOr<int> OrdinalOfPointer(const void* pointer) {
  RETURN_IF_ERROR(LoadDriver());
  int ordinal = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuPointerGetAttribute, &ordinal,
                            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                            AddressOf(pointer)));
  return ordinal;
}

}  // namespace unstick::gpu
