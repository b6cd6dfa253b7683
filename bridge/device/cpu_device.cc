#include "bridge/device/cpu_device.h"

#include "base/text.h"
#include "bridge/device/host_memory.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/pass.h"
#include "kernels/cpu/simd.h"

namespace unstick {
namespace {

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : threads_(threads) {}

  std::string Name() const override { return "cpu"; }

  std::string KernelName() const override {
    return fmt::format("{}, {}", cpu::SimdTarget(),
                       Counted(threads_, "thread"));
  }

  const gpu::Card* card() const override { return nullptr; }
  uint64_t Capacity(Location /*location*/) const override {
    return HostCapacity();
  }
  uint64_t BytesOnGpu() const override { return 0; }
  absl::Status Health() const override { return absl::OkStatus(); }

  absl::StatusOr<std::unique_ptr<SharedBuffer>> Allocate(
      uint64_t size, Location /*location*/, ClientAccess access) override {
    return AllocateOnHost(size, access);
  }

  absl::StatusOr<std::unique_ptr<SharedBuffer>> Import(
      int fd, uint64_t size, Location /*location*/) override {
    return ImportOnHost(fd, size);
  }

  absl::StatusOr<std::vector<Tally>> RunPass(std::span<const PassJob> jobs,
                                             Draw draw) override {
    return cpu::RunPass(jobs, draw, threads_);
  }

 private:
  const int threads_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> MakeCpuDevice(int threads) {
  if (!cpu::PassesSelfCheck()) {
    return Internal("the {} kernel fails its self-check on this processor",
                    cpu::SimdTarget());
  }
  return std::make_unique<CpuDevice>(threads > 0 ? threads
                                                 : cpu::DefaultThreads());
}

}  // namespace unstick
