// The double's GPUs, contexts and scripted faults.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>
#include <vector>

#include "tests/gpu_double/double.h"

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names.
struct CUctx_st {
  CUdevice ordinal = 0;
};

namespace unstick::gpu_double {
namespace {

bool initialized = false;
std::vector<int> visible;
CUctx_st contexts[kGpus];
thread_local std::vector<CUcontext> current;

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

Fault FaultOf(const char* call) {
  const char* folder = std::getenv("GPU_DOUBLE_FAULTS");
  if (folder == nullptr) return {};
  const std::string path = std::string(folder) + "/" + call;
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
  std::snprintf(name, len, "GPU double %d", PhysicalGpu(dev));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice dev) {
  std::memset(uuid->bytes, 0xD0 + PhysicalGpu(dev), sizeof(uuid->bytes));
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice /*dev*/) {
  *bytes = size_t{4} << 30;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib,
                              CUdevice /*dev*/) {
  const bool major = attrib == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  Require(major || attrib == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
          "an attribute that the double knows");
  *pi = !major ? 0 : std::getenv("GPU_DOUBLE_OLD") != nullptr ? 7 : 9;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  DOUBLE_CALL("cuDevicePrimaryCtxRetain");
  PhysicalGpu(dev);
  contexts[dev].ordinal = dev;
  *pctx = &contexts[dev];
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
