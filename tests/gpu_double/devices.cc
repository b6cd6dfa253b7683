// The double's GPUs, contexts and scripted faults.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <utility>
#include <vector>

#include "tests/gpu_double/double.h"

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names.
struct CUctx_st {
  CUdevice ordinal = 0;
  int64_t stacks = -1;  // Their bytes, once it is retained.
};

namespace unstick::gpu_double {
namespace {

bool initialized = false;
std::vector<int> visible;
CUctx_st contexts[kGpus];
thread_local std::vector<CUcontext> current;

// These sizes are made up, and only of the right order.
constexpr int64_t kBareContext = 200 * kMebibyte;
constexpr int64_t kStacks = 200 * kMebibyte;

bool IsMig() { return NumberIn("GPU_DOUBLE_MIG", 0) != 0; }
bool HasMps() { return NumberIn("GPU_DOUBLE_MPS", 0) != 0; }
int ComputeMode() {
  return NumberIn("GPU_DOUBLE_COMPUTE_MODE", CU_COMPUTEMODE_DEFAULT);
}
int DriverVersion() { return NumberIn("GPU_DOUBLE_DRIVER_VERSION", 13000); }

}  // namespace

std::unique_lock<std::recursive_mutex> Lock() {
  static auto* const mutex = new std::recursive_mutex;
  return std::unique_lock(*mutex);
}

void Require(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "GPU double: broken rule: %s\n", rule);
  std::abort();
}

std::string Folder() {
  if (const char* given = std::getenv("GPU_DOUBLE_FAULTS")) return given;
  Dl_info self = {};
  dladdr(reinterpret_cast<void*>(&Folder), &self);
  return std::filesystem::canonical(self.dli_fname).parent_path();
}

int NumberIn(const char* variable, int otherwise) {
  const char* given = std::getenv(variable);
  return given != nullptr ? static_cast<int>(std::strtol(given, nullptr, 10))
                          : otherwise;
}

Fault FaultOf(const char* call) {
  const std::string folder = Folder();
  if (const int calls =
          open((folder + "/calls").c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
      calls >= 0) {
    dprintf(calls, "%d %s\n", getpid(), call);
    close(calls);
  }
  const std::string path = folder + "/" + call;
  if (access(path.c_str(), F_OK) != 0) return {};
  std::string what;
  std::string how_often;
  std::ifstream(path) >> what >> how_often;
  if (what.empty() || (how_often != "always" && unlink(path.c_str()) != 0))
    return {};
  return {static_cast<int>(std::strtol(what.c_str(), nullptr, 10)),
          what == "hang", what == "corrupt"};
}

int PhysicalGpu(CUdevice ordinal) {
  Require(ordinal >= 0 && ordinal < std::ssize(visible),
          "cuInit first, and a GPU that is visible");
  return visible[ordinal];
}

bool IsVisible(int physical_gpu) {
  return std::ranges::count(visible, physical_gpu) > 0;
}

CUdevice CurrentOrdinal() {
  Require(!current.empty(), "a context must be current");
  return current.back()->ordinal;
}

extern "C" {

CUresult cuInit(unsigned int Flags) {
  DOUBLE_CALL("cuInit");
  while (fault.hang) pause();
  Require(Flags == 0, "cuInit's flags must be 0");
  if (!initialized) {
    const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream numbers(list != nullptr ? list : "0,1,2,3");
    for (int gpu = 0; numbers >> gpu && gpu >= 0 && gpu < kGpus;
         numbers.ignore()) {
      visible.push_back(gpu);
    }
  }
  initialized = true;
  return visible.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** pStr) {
  *pStr = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
          : error == CUDA_ERROR_NO_DEVICE ? "no CUDA-capable device is detected"
                                          : "an error of the double";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  Require(initialized, "cuInit first");
  *count = static_cast<int>(visible.size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  PhysicalGpu(*device = ordinal);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int len, CUdevice dev) {
  std::snprintf(name, len, "GPU double %d%s", PhysicalGpu(dev),
                IsMig() ? " MIG 1g.10gb" : "");
  return CUDA_SUCCESS;
}

// Only this version tells the instances of one GPU apart.
CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice dev) {
  std::memset(uuid->bytes, (IsMig() ? 0xE0 : 0xD0) + PhysicalGpu(dev),
              sizeof(uuid->bytes));
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* driverVersion) {
  *driverVersion = DriverVersion();
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice /*dev*/) {
  *bytes = TotalMemory();
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  DOUBLE_CALL("cuMemGetInfo");
  *total = TotalMemory();
  *free = *total - UsedMemory(PhysicalGpu(CurrentOrdinal()));
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* canAccessPeer, CUdevice dev,
                               CUdevice peerDev) {
  *canAccessPeer = PhysicalGpu(dev) != PhysicalGpu(peerDev) && !IsMig() &&
                   NumberIn("GPU_DOUBLE_PEERS", 1) != 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib,
                              CUdevice /*dev*/) {
  switch (attrib) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      *pi = std::getenv("GPU_DOUBLE_OLD") != nullptr ? 7 : 9;
      break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      *pi = 0;
      break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
      *pi = ComputeMode();
      break;
#if CUDA_VERSION >= 12030
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED:
      *pi = HasMps();
      return DriverVersion() >= 12030 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
#endif
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  DOUBLE_CALL("cuDevicePrimaryCtxRetain");
  const int gpu = PhysicalGpu(dev);
  if (contexts[dev].stacks < 0) {
    if (ComputeMode() == CU_COMPUTEMODE_PROHIBITED ||
        (ComputeMode() == CU_COMPUTEMODE_EXCLUSIVE_PROCESS && !HasMps() &&
         UsedMemory(gpu) > 0))
      return CUDA_ERROR_DEVICE_UNAVAILABLE;
    if (!Charge(gpu, kBareContext + kStacks)) return CUDA_ERROR_OUT_OF_MEMORY;
    contexts[dev] = {dev, kStacks};
  }
  *pctx = &contexts[dev];
  return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
  DOUBLE_CALL("cuCtxSetLimit");
  Require(limit == CU_LIMIT_STACK_SIZE && value == 0,
          "a limit that the double knows");
  const CUdevice ordinal = CurrentOrdinal();
  Charge(PhysicalGpu(ordinal), -std::exchange(contexts[ordinal].stacks, 0));
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
  Require(ctx != nullptr, "push a context");
  current.push_back(ctx);
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  thread_local CUstreamCaptureMode own = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::swap(*mode, own);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* pctx) {
  CurrentOrdinal();
  if (pctx != nullptr) *pctx = current.back();
  current.pop_back();
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace unstick::gpu_double
// NOLINTEND(readability-identifier-naming)
