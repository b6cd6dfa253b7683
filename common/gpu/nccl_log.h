// NCCL says only in its log which network it has chosen, and why a call failed.
#ifndef UNSTICK_GPU_NCCL_LOG_H_
#define UNSTICK_GPU_NCCL_LOG_H_

#include <string>

namespace unstick::gpu {

// Comes before NCCL is loaded. From then on its warnings go to standard error,
// as does all that NCCL_DEBUG asks for. If NCCL_DEBUG_FILE is set, the log is
// left to that file.
void FollowNcclLog();

// Empty where the log has not said.
struct NcclNetwork {
  std::string name;     // "IB", "Socket", or a plug-in's.
  std::string devices;  // "[0]mlx5_0:1/IB [1]mlx5_1:1/IB"
};

// Catches up with the log first.
NcclNetwork ReadNcclLog();

}  // namespace unstick::gpu

#endif  // UNSTICK_GPU_NCCL_LOG_H_
