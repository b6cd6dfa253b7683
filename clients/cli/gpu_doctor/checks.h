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

struct Job {
  uint64_t served_bytes = 0;
  uint64_t ranks = 1;  // The trainer's.
  bool holds_on_gpu = true;
  uint64_t chunk_size = 0;  // 0 is the default.
};

// The least of any GPU.
struct Room {
  uint64_t free = UINT64_MAX;
  uint64_t memory = UINT64_MAX;
};

Finding CheckCost(const Job& job, std::optional<Room> room);

// In bandwidth.cc.
Finding CheckBandwidth(gpu::Gpu& gpu);

// In network.cc: NCCL, and the network that it chooses. `gpu` may be null.
std::vector<Finding> CheckNccl(const std::string& path, gpu::Gpu* gpu);

}  // namespace unstick::cli

#endif  // UNSTICK_CLIENTS_CLI_GPU_DOCTOR_CHECKS_H_
