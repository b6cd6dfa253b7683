#include "gpu/nccl.h"

#include "base/library.h"
#include "base/text.h"
#include "base/wait.h"

namespace unstick::gpu {

absl::StatusOr<Nccl> Nccl::Load(const std::string& path) {
  Library library(path.empty() ? "libnccl.so.2" : path);
  Nccl nccl;
  library.Bind("ncclGetVersion", nccl.get_version);
  library.Bind("ncclGetErrorString", nccl.get_error_string);
  library.Bind("ncclGetLastError", nccl.get_last_error);
  library.Bind("ncclGetUniqueId", nccl.get_unique_id);
  library.Bind("ncclCommInitRankConfig", nccl.comm_init_rank_config);
  library.Bind("ncclCommGetAsyncError", nccl.comm_get_async_error);
  library.Bind("ncclGroupStart", nccl.group_start);
  library.Bind("ncclGroupEnd", nccl.group_end);
  library.Bind("ncclSend", nccl.send);
  library.Bind("ncclRecv", nccl.recv);
  library.Bind("ncclBroadcast", nccl.broadcast);
  library.Bind("ncclAllReduce", nccl.all_reduce);
  if (!library.status().ok()) {
    return Refused(
        "cannot load NCCL ({}): give --nccl the path of a libnccl.so.2, such "
        "as the one in PyTorch's site-packages/nvidia/nccl/lib",
        MessageOf(library.status()));
  }
  int version = 0;
  RETURN_IF_ERROR(nccl.StatusOf("ncclGetVersion", nccl.get_version(&version)));
  nccl.release = fmt::format("{}.{}.{}", version / 10000, version / 100 % 100,
                             version % 100);
  if (version < kOldest) {
    return Refused("NCCL {} is too old: 2.14 or later is needed", nccl.release);
  }
  return nccl;
}

absl::Status Nccl::StatusOf(const char* call, Result result) const {
  if (result == kSuccess || result == kInProgress) return absl::OkStatus();
  const std::string detail = get_last_error(nullptr);
  return Internal("{}: {} (NCCL error {}){}", call, get_error_string(result),
                  result, detail.empty() ? "" : ": " + Printable(detail));
}

Nccl::Result Nccl::StateOf(Comm comm) const {
  Result state = kSuccess;
  const Result asked = comm_get_async_error(comm, &state);
  return asked != kSuccess ? asked : state;
}

// The work is on the stream only once the call is no longer in progress.
absl::Status Nccl::Run(Gpu& gpu, const char* name, const Comm& comm,
                       const std::function<Result(Stream)>& call,
                       double timeout) const {
  absl::Status started;
  const auto enqueue = [&](Stream stream) {
    Result result = call(stream);
    const bool settled = Poll(After(timeout), [&] {
      if (result == kInProgress) result = StateOf(comm);
      return result != kInProgress;
    });
    return started = settled ? StatusOf(name, result)
                             : TimedOut("waited {} s for {}", timeout, name);
  };
  const auto check = [&] {
    return started.ok() ? StatusOf(name, StateOf(comm)) : started;
  };
  return gpu.Run(enqueue, check, timeout);
}

}  // namespace unstick::gpu
