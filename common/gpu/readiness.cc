#include "gpu/readiness.h"

#include <unistd.h>

#include <cstdlib>

#include "base/text.h"

namespace unstick::gpu {

std::string CudaRelease(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

int OldestDriver(int build_version) {
  return build_version < 13000 ? 535 : 580;
}

absl::Status CheckDriver(int driver_version, int build_version) {
  // Machine code runs on every driver of its major release.
  if (driver_version / 1000 >= build_version / 1000) return absl::OkStatus();
  return Refused(
      "the driver runs CUDA {} at most, and this Unstick was built with {}: {}",
      CudaRelease(driver_version), CudaRelease(build_version),
      driver_version < 12000
          ? fmt::format("update the driver to {} or later",
                        OldestDriver(build_version))
          : fmt::format("install a wheel from `make wheel`, which is built "
                        "with CUDA 12, "
                        "or update the driver to {} or later",
                        OldestDriver(build_version)));
}

absl::Status CheckArchitecture(const Card& card) {
  constexpr int kOldest = 80;
  if (card.architecture >= kOldest) return absl::OkStatus();
  return Refused(
      "{} is sm_{}, and the kernels need sm_{} or later: use a newer GPU, or "
      "--device cpu",
      Printable(card.name), card.architecture, kOldest);
}

absl::Status CheckComputeMode(const Card& card) {
  // To the GPU, all clients of an MPS server are one process.
  if (card.compute_mode == ComputeMode::kDefault ||
      (card.compute_mode == ComputeMode::kExclusive && card.mps))
    return absl::OkStatus();
  return Refused(
      "its compute mode is {}, but a sidecar must share it with other "
      "processes: have root run `nvidia-smi -i {} -c DEFAULT`",
      card.compute_mode == ComputeMode::kExclusive ? "EXCLUSIVE_PROCESS"
                                                   : "PROHIBITED",
      card.uuid);
}

absl::Status CheckWholeGpu(const Card& card) {
  if (!card.mig) return absl::OkStatus();
  return Refused(
      "it is a MIG instance, which can reach no other GPU: keep the trainer "
      "and the engine on one instance, with one sidecar (unstick host "
      "--devices cuda:0), or use whole GPUs");
}

bool HasGpu() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets it.
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (*visible == '\0' || *visible == '-')) return false;
  if (access("/dev/nvidiactl", F_OK) == 0) return true;
  // A machine with no GPU may still have the library, or the toolkit's stub.
  return DriverVersion().ok() &&
         (visible != nullptr || !absl::IsNotFound(CountCards().status()));
}

}  // namespace unstick::gpu
