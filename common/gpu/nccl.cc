#include "gpu/nccl.h"

#include <dlfcn.h>

#include <cstdlib>

#include "base/address.h"
#include "base/library.h"
#include "base/mutex.h"
#include "base/text.h"

namespace unstick::gpu {
namespace {

// Abort frees the communicator, so no call may go on beside it.
Mutex calling;

std::string NcclPath(const std::string& given) {
  for (const std::string& path : {given, Environment("UNSTICK_NCCL"),
                                  Environment("UNSTICK_NCCL_OF_PYTHON")}) {
    if (!path.empty()) return path;
  }
  return "libnccl.so.2";
}

}  // namespace

// Left alone, NCCL takes 12 MiB for each of 32 channels to each GPU of the
// host, and more for collectives that a link never makes. Four channels are
// what it gives a network card of 400 Gbit/s.
// NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment
// yet.
void Nccl::KeepBuffersSmall() {
  setenv("NCCL_MAX_NCHANNELS", "4", /*replace=*/0);
  setenv("NCCL_NCHANNELS_PER_NET_PEER", "4", /*replace=*/0);
  setenv("NCCL_NVLS_ENABLE", "0", /*replace=*/0);
  setenv("NCCL_NVB_PRECONNECT", "0", /*replace=*/0);
  unsetenv("NCCL_COMM_BLOCKING");  // It would override what we ask for.
}
// NOLINTEND(concurrency-mt-unsafe)

absl::StatusOr<Nccl> Nccl::Load(const std::string& path) {
  Library library(NcclPath(path));
  Nccl nccl;
  library.Bind("ncclGetVersion", nccl.get_version);
  library.Bind("ncclGetErrorString", nccl.get_error_string);
  library.Bind("ncclGetLastError", nccl.get_last_error);
  library.Bind("ncclGetUniqueId", nccl.get_unique_id);
  library.Bind("ncclCommInitRankConfig", nccl.comm_init_rank_config);
  library.Bind("ncclCommGetAsyncError", nccl.comm_get_async_error);
  library.Bind("ncclCommAbort", nccl.comm_abort);
  library.Bind("ncclGroupStart", nccl.group_start);
  library.Bind("ncclGroupEnd", nccl.group_end);
  library.Bind("ncclSend", nccl.send);
  library.Bind("ncclRecv", nccl.recv);
  library.Bind("ncclBroadcast", nccl.broadcast);
  library.Bind("ncclAllReduce", nccl.all_reduce);
  if (!library.status().ok()) {
    return Refused(
        "cannot load NCCL ({}): install PyTorch or nvidia-nccl-cu12 beside "
        "Unstick, or give --nccl the path of a libnccl.so.2",
        MessageOf(library.status()));
  }
  Dl_info loaded = {};
  dladdr(reinterpret_cast<void*>(nccl.get_version), &loaded);
  nccl.path = loaded.dli_fname;
  int version = 0;
  RETURN_IF_ERROR(nccl.StatusOf("ncclGetVersion", nccl.get_version(&version)));
  nccl.release = fmt::format("{}.{}.{}", version / 10000, version / 100 % 100,
                             version % 100);
  if (version < kOldest) {
    return Refused(
        "NCCL {} is too old: give --nccl the path of 2.14 or later, in place "
        "of {}",
        nccl.release, Printable(nccl.path));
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
  const MutexLock lock(calling);
  Result state = kSuccess;
  const Result asked = comm_get_async_error(comm, &state);
  return asked != kSuccess ? asked : state;
}

void Nccl::Abort(const Comm& comm) const {
  calling.LockForGood();
  if (comm != nullptr) comm_abort(comm);
}

// The work is on the stream only once the call is no longer in progress.
absl::Status Nccl::Run(Gpu& gpu, const char* name, const Comm& comm,
                       const std::function<Result(Stream)>& call,
                       double timeout) const {
  absl::Status started;
  const auto enqueue = [&](Stream stream) {
    Result result = kSuccess;
    {
      const MutexLock lock(calling);
      result = call(stream);
    }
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
