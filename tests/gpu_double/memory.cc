// The double's memory. An allocation is a memfd named "gpu-double-N", so a test
// can see in /proc who keeps a GPU's memory alive.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <map>

#include "tests/gpu_double/double.h"

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names.
namespace unstick::gpu_double {
namespace {

constexpr size_t kGranule = size_t{2} << 20;
constexpr auto kByDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

struct Range {
  size_t size = 0;
  std::byte* real = nullptr;  // Null while it is only reserved.
  int gpu = -1;               // The physical one that may use it.
  bool pinned = false;
  int access = 0;  // CUmemAccess_flags
};

struct Allocation {
  int fd;
  size_t size;
  int gpu;
  bool exportable;
};

// Never destroyed, since Python frees its arrays late.
auto& ranges = *new std::map<CUdeviceptr, Range>;
auto& allocations = *new std::map<CUmemGenericAllocationHandle, Allocation>;
auto& registered = *new std::map<const void*, CUdeviceptr>;
CUmemGenericAllocationHandle last_handle = 0;

CUdeviceptr Reserve(size_t size) {
  const auto address = reinterpret_cast<CUdeviceptr>(
      mmap(nullptr, size, PROT_NONE,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  ranges[address] = {size};
  return address;
}

void Unreserve(CUdeviceptr address) {
  munmap(AsPointer(address), ranges.at(address).size);
  ranges.erase(address);
}

Range& Exactly(CUdeviceptr address, size_t size) {
  Require(ranges.contains(address) && ranges[address].size == size,
          "name a whole range that was reserved");
  return ranges[address];
}

std::pair<const CUdeviceptr, Range>* Around(const void* pointer) {
  const auto address = reinterpret_cast<CUdeviceptr>(pointer);
  auto range = ranges.upper_bound(address);
  if (range == ranges.begin()) return nullptr;
  --range;
  return address - range->first < range->second.size ? &*range : nullptr;
}

std::string NameOf(int gpu) { return "gpu-double-" + std::to_string(gpu); }

}  // namespace

std::byte* Translate(CUdevice gpu, const void* address, uint64_t size,
                     bool write) {
  const auto* found = Around(address);
  Require(found != nullptr && found->second.real != nullptr,
          "the GPU must be given a device address that is mapped");
  const auto& [start, range] = *found;
  const uint64_t offset = reinterpret_cast<CUdeviceptr>(address) - start;
  Require(size <= range.size - offset, "stay inside the allocation");
  Require(range.gpu == PhysicalGpu(gpu), "use memory on its own GPU");
  Require(range.access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ||
              (!write && range.access == CU_MEM_ACCESS_FLAGS_PROT_READ),
          "cuMemSetAccess must allow the access");
  return range.real + offset;
}

bool IsDeviceAddress(const void* address) { return Around(address) != nullptr; }

bool IsPinned(const void* host) {
  auto entry = registered.upper_bound(host);
  if (entry == registered.begin()) return false;
  const Range& range = ranges.at((--entry)->second);
  return host < range.real + range.size;
}

extern "C" {

CUresult cuMemGetAllocationGranularity(
    size_t* granularity, const CUmemAllocationProp* /*prop*/,
    CUmemAllocationGranularity_flags /*option*/) {
  *granularity = kGranule;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* prop,
                     unsigned long long flags) {  // NOLINT(google-runtime-int)
  DOUBLE_CALL("cuMemCreate");
  Require(size > 0 && size % kGranule == 0 && flags == 0,
          "allocate whole granules");
  Require(prop->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
              prop->location.type == CU_MEM_LOCATION_TYPE_DEVICE,
          "allocate pinned device memory");
  const int gpu = PhysicalGpu(prop->location.id);
  const int fd = memfd_create(NameOf(gpu).c_str(), MFD_CLOEXEC);
  if (ftruncate(fd, static_cast<off_t>(size)) != 0 ||
      !Charge(gpu, static_cast<int64_t>(size))) {
    close(fd);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  allocations[*handle = ++last_handle] = {
      fd, size, gpu, prop->requestedHandleTypes == kByDescriptor};
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const auto lock = Lock();
  Require(allocations.contains(handle), "release a handle once");
  const Allocation& allocation = allocations[handle];
  if (allocation.exportable)
    Charge(allocation.gpu, -static_cast<int64_t>(allocation.size));
  close(allocation.fd);
  allocations.erase(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(
    void* shareableHandle, CUmemGenericAllocationHandle handle,
    CUmemAllocationHandleType handleType,
    unsigned long long flags) {  // NOLINT(google-runtime-int)
  DOUBLE_CALL("cuMemExportToShareableHandle");
  Require(allocations.at(handle).exportable && handleType == kByDescriptor &&
              flags == 0,
          "export only as the type that was requested");
  *static_cast<int*>(shareableHandle) = dup(allocations[handle].fd);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(
    CUmemGenericAllocationHandle* handle, void* osHandle,
    CUmemAllocationHandleType shHandleType) {
  DOUBLE_CALL("cuMemImportFromShareableHandle");
  CurrentOrdinal();
  const int fd = static_cast<int>(reinterpret_cast<intptr_t>(osHandle));
  std::error_code error;
  const std::string name = std::filesystem::read_symlink(
      "/proc/self/fd/" + std::to_string(fd), error);
  struct stat info = {};
  int gpu = 0;
  while (gpu < kGpus && name.find(NameOf(gpu)) == std::string::npos) ++gpu;
  Require(shHandleType == kByDescriptor && fstat(fd, &info) == 0 && gpu < kGpus,
          "import a descriptor of a GPU's memory");
  if (!IsVisible(gpu)) return CUDA_ERROR_INVALID_DEVICE;
  allocations[*handle = ++last_handle] = {fcntl(fd, F_DUPFD_CLOEXEC, 0),
                                          static_cast<size_t>(info.st_size),
                                          gpu, false};
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(
    CUdeviceptr* ptr, size_t size, size_t /*alignment*/, CUdeviceptr /*addr*/,
    unsigned long long flags) {  // NOLINT(google-runtime-int)
  DOUBLE_CALL("cuMemAddressReserve");
  Require(size % kGranule == 0 && flags == 0, "reserve whole granules");
  *ptr = Reserve(size);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
  const auto lock = Lock();
  Require(Exactly(ptr, size).real == nullptr,
          "unmap a range before freeing it");
  Unreserve(ptr);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {  // NOLINT(google-runtime-int)
  DOUBLE_CALL("cuMemMap");
  const Allocation& allocation = allocations.at(handle);
  Range& range = Exactly(ptr, size);
  Require(range.real == nullptr && size == allocation.size && offset == 0 &&
              flags == 0,
          "map a whole allocation, once");
  range.real = static_cast<std::byte*>(mmap(
      nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, allocation.fd, 0));
  range.gpu = allocation.gpu;
  // Fresh memory holds anything.
  if (allocation.exportable) std::memset(range.real, 0xCD, size);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
  const auto lock = Lock();
  Range& range = Exactly(ptr, size);
  Require(range.real != nullptr && !range.pinned, "unmap what is mapped");
  munmap(range.real, size);
  range = {size};
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size,
                        const CUmemAccessDesc* desc, size_t count) {
  DOUBLE_CALL("cuMemSetAccess");
  Range& range = Exactly(ptr, size);
  Require(range.real != nullptr && count == 1 &&
              desc->location.type == CU_MEM_LOCATION_TYPE_DEVICE,
          "give one GPU access to a mapped range");
  const int gpu = PhysicalGpu(desc->location.id);
  Require(gpu == range.gpu || desc->flags == CU_MEM_ACCESS_FLAGS_PROT_READ,
          "only read a peer's memory");
  range.gpu = gpu;
  range.access = desc->flags;
  return CUDA_SUCCESS;
}

// Only the tests' arrays come from here. It has exactly the size asked for.
CUresult cuMemAlloc(CUdeviceptr* dptr, size_t bytesize) {
  const auto lock = Lock();
  *dptr = Reserve(bytesize);
  ranges[*dptr] = {bytesize, static_cast<std::byte*>(std::calloc(bytesize, 1)),
                   PhysicalGpu(CurrentOrdinal()), false,
                   CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr dptr) {
  const auto lock = Lock();
  std::free(ranges.at(dptr).real);
  Unreserve(dptr);
  return CUDA_SUCCESS;
}

// The device's address differs from the host's, as it may on a real one.
CUresult cuMemHostRegister(void* p, size_t bytesize, unsigned int Flags) {
  DOUBLE_CALL("cuMemHostRegister");
  const bool read_only = (Flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0;
  Require(bytesize > 0 && !IsPinned(p) && !IsDeviceAddress(p) &&
              (Flags & ~CU_MEMHOSTREGISTER_READ_ONLY) ==
                  CU_MEMHOSTREGISTER_DEVICEMAP,
          "register host memory once, for the device to map");
  const CUdeviceptr address = registered[p] = Reserve(bytesize);
  ranges[address] = {bytesize, static_cast<std::byte*>(p),
                     PhysicalGpu(CurrentOrdinal()), true,
                     read_only ? CU_MEM_ACCESS_FLAGS_PROT_READ
                               : CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* pdptr, void* p,
                                   unsigned int Flags) {
  DOUBLE_CALL("cuMemHostGetDevicePointer");
  CurrentOrdinal();
  Require(registered.contains(p) && Flags == 0, "register host memory first");
  *pdptr = registered[p];
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* p) {
  const auto lock = Lock();
  CurrentOrdinal();
  Require(registered.contains(p) && msync(p, 1, MS_ASYNC) == 0,
          "unregister host memory once, before unmapping it");
  Unreserve(registered[p]);
  registered.erase(p);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute,
                               CUdeviceptr ptr) {
  const auto lock = Lock();
  Require(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
          "an attribute that the double knows");
  const auto* found = Around(AsPointer(ptr));
  if (IsPinned(AsPointer(ptr)))
    found = Around(
        AsPointer(std::prev(registered.upper_bound(AsPointer(ptr)))->second));
  if (found == nullptr) return CUDA_ERROR_INVALID_VALUE;
  int& ordinal = *static_cast<int*>(data) = 0;
  while (PhysicalGpu(ordinal) != found->second.gpu) ++ordinal;
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace unstick::gpu_double
// NOLINTEND(readability-identifier-naming)
