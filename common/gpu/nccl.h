// The table that every call to NCCL goes through. It is filled at run time.
//
// What little we use of NCCL is declared here, so that building needs no copy
// of it. The tests compare these declarations with nccl.h.
#ifndef UNSTICK_GPU_NCCL_H_
#define UNSTICK_GPU_NCCL_H_

#include <cstddef>
#include <functional>
#include <string>

#include "base/status.h"
#include "gpu/gpu.h"
#include "kernels/core/dtype.h"

namespace unstick::gpu {

struct Nccl {
  using Comm = void*;
  using Result = int;

  static constexpr Result kSuccess = 0;
  static constexpr Result kInProgress = 7;
  static constexpr int kUint8 = 1;
  static constexpr int kSum = 0;
  // The first release with non-blocking communicators.
  static constexpr int kOldest = 21400;

  struct UniqueId {
    char bytes[128];
  };

  // As in that release. Later ones go by its size and its version.
  struct Config {
    size_t size = sizeof(Config);
    unsigned magic = 0xcafebeef;
    unsigned version = kOldest;
    int blocking = 0;
  };

  // An empty path means UNSTICK_NCCL, then the NCCL of the Python environment
  // that started this process, then the libnccl.so.2 that the loader finds.
  static absl::StatusOr<Nccl> Load(const std::string& path);

  // Comes before Load, in a process whose peers all do the same. Settings that
  // the user has made stand.
  static void KeepBuffersSmall();

  // NCCL's number for a type, or kUint8 if the oldest release has none.
  static constexpr int TypeOf(Dtype dtype) {
    switch (dtype) {
      case Dtype::kInt8:
        return 0;
      case Dtype::kInt32:
        return 2;
      case Dtype::kInt64:
        return 4;
      case Dtype::kFloat16:
        return 6;
      case Dtype::kFloat32:
        return 7;
      case Dtype::kFloat64:
        return 8;
      case Dtype::kBfloat16:
        return 9;
      default:
        return kUint8;
    }
  }

  // A call that is still in progress counts as a success.
  absl::Status StatusOf(const char* call, Result result) const;

  // kInProgress until the last call on the communicator has taken effect.
  Result StateOf(Comm comm) const;

  // Makes a call with the GPU's context current, and waits for its work. The
  // call may be the one that sets `comm`.
  absl::Status Run(Gpu& gpu, const char* name, const Comm& comm,
                   const std::function<Result(Stream)>& call,
                   double timeout) const;

  // Ends the communicator's work on the GPU, if it has one. That can hang. Any
  // later call by another thread waits for good.
  void Abort(const Comm& comm) const;

  std::string release;  // "2.28.9"
  std::string path;

  Result (*get_version)(int* version) = nullptr;
  const char* (*get_error_string)(Result result) = nullptr;
  const char* (*get_last_error)(Comm comm) = nullptr;
  Result (*get_unique_id)(UniqueId* id) = nullptr;
  Result (*comm_init_rank_config)(Comm* comm, int ranks, UniqueId id, int rank,
                                  Config* config) = nullptr;
  Result (*comm_get_async_error)(Comm comm, Result* state) = nullptr;
  Result (*comm_abort)(Comm comm) = nullptr;
  Result (*group_start)() = nullptr;
  Result (*group_end)() = nullptr;
  Result (*send)(const void* from, size_t count, int type, int peer, Comm comm,
                 Stream stream) = nullptr;
  Result (*recv)(void* to, size_t count, int type, int peer, Comm comm,
                 Stream stream) = nullptr;
  Result (*broadcast)(const void* from, void* to, size_t count, int type,
                      int root, Comm comm, Stream stream) = nullptr;
  Result (*all_reduce)(const void* from, void* to, size_t count, int type,
                       int operation, Comm comm, Stream stream) = nullptr;
};

}  // namespace unstick::gpu

#endif  // UNSTICK_GPU_NCCL_H_
