// The table that every call to CUDA goes through. It is filled at run time.
#ifndef UNSTICK_GPU_CUDA_DRIVER_H_
#define UNSTICK_GPU_CUDA_DRIVER_H_

#include <cuda.h>

#include <atomic>
#include <cstddef>

#include "base/status.h"

// cuda.h renames some of these, to the version that it declares.
#define UNSTICK_CUDA_CALLS(X)       \
  X(cuCtxPopCurrent)                \
  X(cuCtxPushCurrent)               \
  X(cuCtxSetLimit)                  \
  X(cuDeviceCanAccessPeer)          \
  X(cuDeviceGet)                    \
  X(cuDeviceGetAttribute)           \
  X(cuDeviceGetCount)               \
  X(cuDeviceGetName)                \
  X(cuDeviceGetUuid_v2)             \
  X(cuDevicePrimaryCtxRetain)       \
  X(cuDeviceTotalMem)               \
  X(cuDriverGetVersion)             \
  X(cuEventCreate)                  \
  X(cuEventDestroy)                 \
  X(cuEventQuery)                   \
  X(cuEventRecord)                  \
  X(cuGetErrorString)               \
  X(cuInit)                         \
  X(cuLaunchKernel)                 \
  X(cuMemAddressFree)               \
  X(cuMemAddressReserve)            \
  X(cuMemCreate)                    \
  X(cuMemExportToShareableHandle)   \
  X(cuMemGetAllocationGranularity)  \
  X(cuMemGetInfo)                   \
  X(cuMemHostGetDevicePointer)      \
  X(cuMemHostRegister)              \
  X(cuMemHostUnregister)            \
  X(cuMemImportFromShareableHandle) \
  X(cuMemMap)                       \
  X(cuMemRelease)                   \
  X(cuMemSetAccess)                 \
  X(cuMemUnmap)                     \
  X(cuMemcpy2DAsync)                \
  X(cuMemcpyDtoDAsync)              \
  X(cuMemcpyDtoHAsync)              \
  X(cuMemcpyHtoDAsync)              \
  X(cuModuleGetFunction)            \
  X(cuModuleLoadData)               \
  X(cuPointerGetAttribute)          \
  X(cuStreamCreate)                 \
  X(cuThreadExchangeStreamCaptureMode)

// Calls through the table, and gives a status that names the call.
#define CUDA_CALL(name, ...) \
  ::unstick::gpu::StatusOf(#name, ::unstick::gpu::TheDriver().name(__VA_ARGS__))

namespace unstick::gpu {

struct Driver {
  // NOLINTNEXTLINE(bugprone-macro-parentheses)
#define UNSTICK_DECLARE(name) decltype(&::name) name = nullptr;
  UNSTICK_CUDA_CALLS(UNSTICK_DECLARE)
#undef UNSTICK_DECLARE
};

// Fills the table and initializes the driver, once. The rest needs this first.
absl::Status LoadDriver();
const Driver& TheDriver();

absl::Status StatusOf(const char* call, CUresult result);

inline CUdeviceptr AddressOf(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}
inline std::byte* PointerTo(CUdeviceptr address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<std::byte*>(address);
}

// A GPU's primary context.
struct Context {
  CUdevice device = 0;
  CUcontext handle = nullptr;
  // Work that never finished may yet touch any mapping, so none is undone.
  std::atomic<bool> stuck = false;
};

// Makes a context current in this thread, and afterwards the earlier one. Our
// calls meanwhile do not spoil a graph that another thread is capturing.
class Entered {
 public:
  explicit Entered(const Context& context)
      : status_(CUDA_CALL(cuCtxPushCurrent, context.handle)) {
    TheDriver().cuThreadExchangeStreamCaptureMode(&mode_);
  }
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;
  ~Entered() {
    TheDriver().cuThreadExchangeStreamCaptureMode(&mode_);
    CUcontext ours = nullptr;
    if (status_.ok()) TheDriver().cuCtxPopCurrent(&ours);
  }

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace unstick::gpu

#endif  // UNSTICK_GPU_CUDA_DRIVER_H_
