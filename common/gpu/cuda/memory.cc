#include "gpu/cuda/memory.h"

#include <fcntl.h>

#include <algorithm>

#include "base/file.h"
#include "base/text.h"

namespace unstick::gpu {
namespace {

constexpr auto kByDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemLocation LocationOf(const Context& context) {
  CUmemLocation location = {};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = context.device;
  return location;
}

// The GPU frees it when no process has it mapped or holds its descriptor.
class MappedMemory final : public Memory {
 public:
  MappedMemory(const Context& context, CUmemGenericAllocationHandle handle,
               uint64_t size)
      : context_(context), handle_(handle), size_(size) {}

  ~MappedMemory() override {
    if (context_.stuck) return;
    const Entered entered(context_);
    if (mapped_) TheDriver().cuMemUnmap(address_, size_);
    if (address_ != 0) TheDriver().cuMemAddressFree(address_, size_);
    TheDriver().cuMemRelease(handle_);
  }

  absl::Status Map(bool writable) {
    RETURN_IF_ERROR(CUDA_CALL(cuMemAddressReserve, &address_, size_, 0, 0, 0));
    RETURN_IF_ERROR(CUDA_CALL(cuMemMap, address_, size_, 0, handle_, 0));
    mapped_ = true;
    const CUmemAccessDesc access = {
        LocationOf(context_), writable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                       : CU_MEM_ACCESS_FLAGS_PROT_READ};
    return CUDA_CALL(cuMemSetAccess, address_, size_, &access, 1);
  }

  absl::Status Export() {
    int fd = -1;
    RETURN_IF_ERROR(CUDA_CALL(cuMemExportToShareableHandle, &fd, handle_,
                              kByDescriptor, 0));
    fd_ = Descriptor(fd);
    // Else a child would keep the memory from being freed.
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    return absl::OkStatus();
  }

  std::byte* data() const override { return PointerTo(address_); }
  uint64_t size() const override { return size_; }
  int fd() const override { return fd_.get(); }

 private:
  const Context& context_;
  const CUmemGenericAllocationHandle handle_;
  const uint64_t size_;
  CUdeviceptr address_ = 0;
  bool mapped_ = false;
  Descriptor fd_;
};

class PinnedMemory final : public Memory {
 public:
  PinnedMemory(const Context& context, std::span<std::byte> host)
      : context_(context), host_(host) {}

  ~PinnedMemory() override {
    const Entered entered(context_);
    TheDriver().cuMemHostUnregister(host_.data());
  }

  absl::Status Locate() {
    return CUDA_CALL(cuMemHostGetDevicePointer, &address_, host_.data(), 0);
  }

  std::byte* data() const override { return PointerTo(address_); }
  uint64_t size() const override { return host_.size(); }
  int fd() const override { return -1; }

 private:
  const Context& context_;
  const std::span<std::byte> host_;
  CUdeviceptr address_ = 0;
};

}  // namespace

MemoryOr AllocateMemory(const Context& context, uint64_t size) {
  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = kByDescriptor;
  properties.location = LocationOf(context);
  size_t granule = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuMemGetAllocationGranularity, &granule,
                            &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
  size = RoundUp(std::max<uint64_t>(size, 1), granule);
  CUmemGenericAllocationHandle handle = 0;
  RETURN_IF_ERROR(
      WithContext("cannot allocate " + FormatBytes(size) + " on the GPU",
                  CUDA_CALL(cuMemCreate, &handle, size, &properties, 0)));
  auto memory = std::make_unique<MappedMemory>(context, handle, size);
  RETURN_IF_ERROR(memory->Map(/*writable=*/true));
  RETURN_IF_ERROR(memory->Export());
  return memory;
}

MemoryOr ImportMemory(const Context& context, int fd, uint64_t size,
                      bool writable) {
  CUmemGenericAllocationHandle handle = 0;
  // The descriptor itself is passed as the pointer.
  RETURN_IF_ERROR(CUDA_CALL(cuMemImportFromShareableHandle, &handle,
                            PointerTo(fd), kByDescriptor));
  auto memory = std::make_unique<MappedMemory>(context, handle, size);
  RETURN_IF_ERROR(memory->Map(writable));
  return memory;
}

MemoryOr PinMemory(const Context& context, std::span<std::byte> host,
                   bool writable) {
  const unsigned flags = CU_MEMHOSTREGISTER_DEVICEMAP |
                         (writable ? 0 : CU_MEMHOSTREGISTER_READ_ONLY);
  RETURN_IF_ERROR(WithContext(
      "cannot pin " + FormatBytes(host.size()) + " of host memory",
      CUDA_CALL(cuMemHostRegister, host.data(), host.size(), flags)));
  auto memory = std::make_unique<PinnedMemory>(context, host);
  RETURN_IF_ERROR(memory->Locate());
  return memory;
}

}  // namespace unstick::gpu
