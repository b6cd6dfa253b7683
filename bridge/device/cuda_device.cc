#include "bridge/device/cuda_device.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "base/text.h"
#include "bridge/device/host_memory.h"
#include "gpu/readiness.h"

namespace unstick {
namespace {

class GpuBuffer final : public SharedBuffer {
 public:
  GpuBuffer(std::unique_ptr<gpu::Memory> memory, std::atomic<uint64_t>& total)
      : memory_(std::move(memory)), total_(total) {
    total_ += size();
  }
  ~GpuBuffer() override {
    const uint64_t bytes = size();
    memory_ = nullptr;
    total_ -= bytes;
  }

  std::byte* data() const override { return memory_->data(); }
  std::byte* host_data() const override { return nullptr; }
  uint64_t size() const override { return memory_->size(); }
  int fd() const override { return memory_->fd(); }

 private:
  std::unique_ptr<gpu::Memory> memory_;
  std::atomic<uint64_t>& total_;
};

class PinnedBuffer final : public SharedBuffer {
 public:
  PinnedBuffer(std::unique_ptr<SharedBuffer> host,
               std::unique_ptr<gpu::Memory> pinned)
      : host_(std::move(host)), pinned_(std::move(pinned)) {}

  std::byte* data() const override { return pinned_->data(); }
  std::byte* host_data() const override { return host_->host_data(); }
  uint64_t size() const override { return host_->size(); }
  int fd() const override { return host_->fd(); }

 private:
  std::unique_ptr<SharedBuffer> host_;
  std::unique_ptr<gpu::Memory> pinned_;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(gpu::Gpu& gpu, double timeout) : gpu_(gpu), timeout_(timeout) {}

  std::string Name() const override {
    return fmt::format("cuda:{}", card()->ordinal);
  }
  std::string KernelName() const override {
    return fmt::format("{}, sm_{}", Printable(card()->name),
                       card()->architecture);
  }
  const gpu::Card* card() const override { return &gpu_.card(); }

  uint64_t Capacity(Location location) const override {
    return location == Location::kGpu ? card()->memory : HostCapacity();
  }
  absl::StatusOr<uint64_t> FreeOnGpu() override {
    return gpu::FreeMemory(gpu_, timeout_);
  }
  uint64_t BytesOnGpu() const override { return on_gpu_; }
  absl::Status Health() const override { return gpu_.Health(); }

  absl::StatusOr<std::unique_ptr<SharedBuffer>> Allocate(
      uint64_t size, Location location, ClientAccess access) override {
    if (location == Location::kGpu) {
      ASSIGN_OR_RETURN(auto memory, gpu_.Allocate(size));
      return std::make_unique<GpuBuffer>(std::move(memory), on_gpu_);
    }
    ASSIGN_OR_RETURN(auto host, AllocateOnHost(size, access));
    ASSIGN_OR_RETURN(auto pinned, gpu_.Pin({host->host_data(), host->size()}));
    return std::make_unique<PinnedBuffer>(std::move(host), std::move(pinned));
  }

  absl::StatusOr<std::unique_ptr<SharedBuffer>> Import(
      int fd, uint64_t size, Location location) override {
    if (location == Location::kGpu) {
      ASSIGN_OR_RETURN(auto memory, gpu_.Import(fd, size, /*writable=*/false));
      return std::make_unique<GpuBuffer>(std::move(memory), imported_);
    }
    ASSIGN_OR_RETURN(auto host, ImportOnHost(fd, size));
    ASSIGN_OR_RETURN(auto pinned,
                     gpu_.PinForReading({host->host_data(), size}));
    return std::make_unique<PinnedBuffer>(std::move(host), std::move(pinned));
  }

  absl::StatusOr<std::vector<Tally>> RunPass(std::span<const PassJob> jobs,
                                             Draw draw) override {
    return gpu_.RunPass(jobs, draw, timeout_);
  }

  absl::StatusOr<std::vector<Tally>> RunPassAndGather(
      std::span<const PassJob> jobs, Draw draw, const SharedBuffer& buffer,
      uint64_t offset, std::span<uint32_t> picks) override {
    if (buffer.location() == Location::kHost)
      return Device::RunPassAndGather(jobs, draw, buffer, offset, picks);
    return gpu_.RunPassAndGather(jobs, draw, buffer.data() + offset, picks,
                                 timeout_);
  }

 private:
  gpu::Gpu& gpu_;
  const double timeout_;
  std::atomic<uint64_t> on_gpu_ = 0;
  std::atomic<uint64_t> imported_ = 0;  // It lies on other GPUs.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> MakeCudaDevice(int ordinal,
                                                       double timeout) {
  // Before a context is made, or the trainer's might be the one that fails.
  ASSIGN_OR_RETURN(const gpu::Card card, gpu::CardOf(ordinal));
  RETURN_IF_ERROR(gpu::CheckComputeMode(card));
  ASSIGN_OR_RETURN(gpu::Gpu * gpu, gpu::Gpu::Get(ordinal));
  if (const absl::Status dropped = gpu::DropStacks(*gpu, timeout);
      !dropped.ok())
    spdlog::warn("the context keeps its stacks: {}", MessageOf(dropped));
  RETURN_IF_ERROR(gpu->LoadKernels(timeout));
  return std::make_unique<CudaDevice>(*gpu, timeout);
}

}  // namespace unstick
