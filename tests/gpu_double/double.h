// A strict double of the CUDA driver and of NCCL, in one shared library.
//
// Device addresses are pages that the host cannot touch. Work on a stream is
// done only when somebody waits for it. A call that breaks a rule of cuda.h or
// nccl.h ends the process. Nothing here says anything about speed.
#ifndef UNSTICK_TESTS_GPU_DOUBLE_DOUBLE_H_
#define UNSTICK_TESTS_GPU_DOUBLE_DOUBLE_H_

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>

namespace unstick::gpu_double {

inline constexpr int kGpus = 4;

// Every entry point holds it.
std::unique_lock<std::recursive_mutex> Lock();

void Require(bool condition, const char* rule);

// What the processes of one pretended machine share: $GPU_DOUBLE_FAULTS, or
// else the folder that the library really lies in.
std::string Folder();

// The machine is set up by variables, such as GPU_DOUBLE_DRIVER_VERSION.
int NumberIn(const char* variable, int otherwise);

// A GPU's memory, over all living processes. Returns false if there is no room.
inline constexpr int64_t kMebibyte = 1 << 20;
int64_t TotalMemory();
int64_t UsedMemory(int physical_gpu);
bool Charge(int physical_gpu, int64_t bytes);

// If the folder has a file `calls`, each call adds a line: "PID NAME".
//
// A test scripts a fault with a file there that is named after the
// call. It holds an error's number, "hang" or "corrupt". The next such call
// removes it, unless " always" follows.
struct Fault {
  int error = 0;
  bool hang = false;
  bool corrupt = false;
};
Fault FaultOf(const char* call);

// The physical GPU behind an ordinal, and behind this thread's context.
int PhysicalGpu(CUdevice ordinal);
CUdevice CurrentOrdinal();
bool IsVisible(int physical_gpu);

// Where the host finds `size` bytes at a device address, which must be mapped
// for that access on the given GPU.
std::byte* Translate(CUdevice gpu, const void* address, uint64_t size,
                     bool write);
bool IsDeviceAddress(const void* address);
bool IsPinned(const void* host);

// It is called until it says that it has finished.
using Work = std::function<bool()>;
void Enqueue(CUstream stream, Work work);

inline void* AsPointer(uint64_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace unstick::gpu_double

// Starts an entry point of the driver.
#define DOUBLE_CALL(name)            \
  const auto lock = Lock();          \
  const Fault fault = FaultOf(name); \
  if (fault.error != 0) return static_cast<CUresult>(fault.error)

#endif  // UNSTICK_TESTS_GPU_DOUBLE_DOUBLE_H_
