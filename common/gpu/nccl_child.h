// What both kinds of link do, as child processes that run NCCL.
#ifndef UNSTICK_GPU_NCCL_CHILD_H_
#define UNSTICK_GPU_NCCL_CHILD_H_

#include <unistd.h>

#include "base/child.h"
#include "gpu/nccl.h"
#include "gpu/nccl_log.h"

namespace unstick::gpu {

// Comes before Nccl::Load.
inline void KeepNcclLogOfChild() {
  dup2(STDERR_FILENO, STDOUT_FILENO);  // Nobody reads a child's own.
  FollowNcclLog();
}

// A process that dies with work on the GPU harms the other clients of an MPS
// server, so there it first tries an abort. All three must last to the end.
inline void LeaveCleanly(const Nccl& nccl, const Gpu& gpu,
                         const Nccl::Comm& comm) {
  BeforeChildExits([&] {
    ReadNcclLog();
    if (gpu.card().mps) nccl.Abort(comm);
  });
}

}  // namespace unstick::gpu

#endif  // UNSTICK_GPU_NCCL_CHILD_H_
