// The checks of `unstick doctor --gpu`.
#ifndef UNSTICK_CLIENTS_CLI_GPU_DOCTOR_CHECKS_H_
#define UNSTICK_CLIENTS_CLI_GPU_DOCTOR_CHECKS_H_

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "clients/cli/gpu_doctor/finding.h"
#include "gpu/gpu.h"

namespace unstick::cli {

// The longest wait for one piece of work on a GPU.
inline constexpr double kCheckSeconds = 15;

// In cards.cc. Only CheckPeers needs a context.
Finding CheckGpuDriver();
std::vector<Finding> CheckCard(const gpu::Card& card);
Finding CheckPeers(std::span<gpu::Gpu* const> gpus);
// For each of `ranks` trainer ranks. `free` is the least of any GPU.
Finding CheckCost(uint64_t served_bytes, uint64_t ranks,
                  std::optional<uint64_t> free);

// In bandwidth.cc.
Finding CheckBandwidth(gpu::Gpu& gpu);

// In network.cc: NCCL, and the network that it chooses. `gpu` may be null.
std::vector<Finding> CheckNccl(const std::string& path, gpu::Gpu* gpu);

}  // namespace unstick::cli

#endif  // UNSTICK_CLIENTS_CLI_GPU_DOCTOR_CHECKS_H_
