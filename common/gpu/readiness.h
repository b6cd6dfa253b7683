// What keeps a GPU from being used, and how to mend it. Sidecars and `unstick
// doctor --gpu` judge by these same rules.
#ifndef UNSTICK_GPU_READINESS_H_
#define UNSTICK_GPU_READINESS_H_

#include <string>

#include "gpu/gpu.h"

namespace unstick::gpu {

// "12.2" for 12020.
std::string CudaRelease(int version);

// The first release of the driver that runs what this CUDA has built.
int OldestDriver(int build_version);

absl::Status CheckDriver(int driver_version, int build_version);
absl::Status CheckArchitecture(const Card& card);
// Whether a sidecar can have a context beside the trainer's and the engine's.
absl::Status CheckComputeMode(const Card& card);
// Whether its sidecar can exchange weights with another.
absl::Status CheckWholeGpu(const Card& card);

// Whether this process seems to have been given a GPU, usable or not.
bool HasGpu();

}  // namespace unstick::gpu

#endif  // UNSTICK_GPU_READINESS_H_
