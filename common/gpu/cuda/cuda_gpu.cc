// gpu::Gpu over the CUDA driver: one stream, and waits with deadlines.
#include <map>
#include <utility>

#include "base/mutex.h"
#include "base/text.h"
#include "gpu/cuda/launcher.h"
#include "gpu/readiness.h"
#include "kernels/core/self_check.h"

namespace unstick::gpu {
namespace {

using Enqueue = std::function<absl::Status(Stream)>;
using Check = std::function<absl::Status()>;

struct DestroyEvent {
  void operator()(CUevent event) const { TheDriver().cuEventDestroy(event); }
};

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(Card card) : card_(std::move(card)) {}

  absl::Status Open() {
    RETURN_IF_ERROR(CUDA_CALL(cuDeviceGet, &context_.device, card_.ordinal));
    RETURN_IF_ERROR(
        CUDA_CALL(cuDevicePrimaryCtxRetain, &context_.handle, context_.device));
    const MutexLock lock(stream_mutex_);
    const Entered entered(context_);
    RETURN_IF_ERROR(entered.status());
    return CUDA_CALL(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
  }

  const Card& card() const override { return card_; }

  absl::Status Health() const override {
    const MutexLock lock(health_mutex_);
    return health_;
  }

  MemoryOr Allocate(uint64_t size) override {
    return Within([&] { return AllocateMemory(context_, size); });
  }
  MemoryOr Import(int fd, uint64_t size, bool writable) override {
    return Within([&] { return ImportMemory(context_, fd, size, writable); });
  }
  MemoryOr Pin(std::span<std::byte> host) override {
    return Within([&] { return PinMemory(context_, host); });
  }
  MemoryOr PinForReading(std::span<std::byte> host) override {
    return Within(
        [&] { return PinMemory(context_, host, /*writable=*/false); });
  }

  absl::Status AwaitStream(Stream stream, double timeout) override {
    return Within([&] {
      return Await(static_cast<CUstream>(stream), {}, timeout,
                   "the work on the caller's stream");
    });
  }

  absl::Status LoadKernels(double timeout) override {
    const MutexLock lock(stream_mutex_);
    return LoadOnce(timeout);
  }

  absl::StatusOr<std::vector<Tally>> RunPass(std::span<const PassJob> jobs,
                                             Draw draw,
                                             double timeout) override {
    return RunPassAndGather(jobs, draw, nullptr, {}, timeout);
  }

  absl::StatusOr<std::vector<Tally>> RunPassAndGather(
      std::span<const PassJob> jobs, Draw draw, const std::byte* chunk,
      std::span<uint32_t> picks, double timeout) override {
    const MutexLock lock(stream_mutex_);
    RETURN_IF_ERROR(LoadOnce(timeout));
    return PassOnStream(jobs, draw, chunk, picks, timeout);
  }

  absl::Status Copy(std::span<const CopyJob> jobs, Direction direction,
                    double timeout) override {
    if (direction == Direction::kOnGpu) RETURN_IF_ERROR(LoadKernels(timeout));
    const auto enqueue =
        [&](Stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(stream_mutex_) {
          if (direction == Direction::kOnGpu) {
            return launcher_->EnqueueCopy(jobs, stream_);
          }
          for (const CopyJob& job : jobs) {
            RETURN_IF_ERROR(EnqueueTransfer(job, direction, stream_));
          }
          return absl::OkStatus();
        };
    return Run(enqueue, {}, timeout);
  }

  absl::Status Gather(const std::byte* chunk, std::span<uint32_t> picks,
                      double timeout) override {
    return RunPassAndGather({}, {}, chunk, picks, timeout).status();
  }

  absl::Status Run(const Enqueue& enqueue, const Check& check,
                   double timeout) override {
    const MutexLock lock(stream_mutex_);
    return RunOnStream(enqueue, check, timeout);
  }

 private:
  template <typename Body>
  std::invoke_result_t<Body> Within(const Body& body) {
    const Entered entered(context_);
    RETURN_IF_ERROR(entered.status());
    return body();
  }

  // Polls an event, since a synchronize can have no deadline.
  absl::Status Await(CUstream stream, const Check& check, double timeout,
                     const char* what) {
    CUevent event = nullptr;
    RETURN_IF_ERROR(CUDA_CALL(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING));
    const std::unique_ptr<CUevent_st, DestroyEvent> owner(event);
    RETURN_IF_ERROR(CUDA_CALL(cuEventRecord, event, stream));
    absl::Status status;
    const bool ended = Poll(After(timeout), [&] {
      const CUresult result = TheDriver().cuEventQuery(event);
      if (result != CUDA_ERROR_NOT_READY) {
        status = StatusOf("cuEventQuery", result);
        return true;
      }
      if (check) status = check();
      return !status.ok();
    });
    if (ended) return status;
    return TimedOut("waited {} s for cuda:{} to finish {}", timeout,
                    card_.ordinal, what);
  }

  absl::Status RunOnStream(const Enqueue& enqueue, const Check& check,
                           double timeout)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(stream_mutex_) {
    RETURN_IF_ERROR(Health());
    const Entered entered(context_);
    RETURN_IF_ERROR(entered.status());
    absl::Status status = enqueue(stream_);
    // Also after a failure, since some of the work may be on the stream.
    const absl::Status finished = Await(stream_, check, timeout, "its work");
    if (!finished.ok()) {
      // That work may yet write anywhere, so nothing more can be trusted.
      const MutexLock marking(health_mutex_);
      health_ = finished;
      context_.stuck = true;
    }
    status.Update(finished);
    return status;
  }

  absl::StatusOr<std::vector<Tally>> PassOnStream(std::span<const PassJob> jobs,
                                                  Draw draw,
                                                  const std::byte* chunk,
                                                  std::span<uint32_t> picks,
                                                  double timeout)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(stream_mutex_) {
    const auto enqueue =
        [&](Stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(stream_mutex_) {
          return launcher_->EnqueuePass(jobs, draw, chunk, picks, stream_);
        };
    RETURN_IF_ERROR(RunOnStream(enqueue, {}, timeout));
    return launcher_->Results(jobs.size(), picks);
  }

  absl::Status LoadOnce(double timeout)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(stream_mutex_) {
    if (launcher_ != nullptr) return absl::OkStatus();
    absl::Status loaded = LoadAndCheck(timeout);
    if (!loaded.ok()) launcher_ = nullptr;
    return loaded;
  }

  absl::Status LoadAndCheck(double timeout)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(stream_mutex_) {
    const Entered entered(context_);
    RETURN_IF_ERROR(entered.status());
    RETURN_IF_ERROR(CheckArchitecture(card_));
    ASSIGN_OR_RETURN(const int driver, DriverVersion());
    RETURN_IF_ERROR(CheckDriver(driver, BuildVersion()));
    ASSIGN_OR_RETURN(launcher_, Launcher::Load(context_));
    ASSIGN_OR_RETURN(
        const auto sample,
        PinnedPages::Create(context_, SelfCheckBytes(kGpuSelfCheckCount)));
    absl::Status failure;
    const bool agrees = AgreesWithReference(
        sample->host.bytes().data(), sample->pinned->data(), kGpuSelfCheckCount,
        [&](const PassJob& job, Draw draw) ABSL_EXCLUSIVE_LOCKS_REQUIRED(
            stream_mutex_) -> std::optional<Tally> {
          const auto tallies =
              PassOnStream({&job, 1}, draw, nullptr, {}, timeout);
          failure = tallies.status();
          return tallies.ok() ? std::optional(tallies->front()) : std::nullopt;
        });
    if (agrees || !failure.ok()) return failure;
    return Internal("the CUDA kernel fails its self-check on {}",
                    Printable(card_.name));
  }

  const Card card_;
  Context context_;

  Mutex stream_mutex_;
  CUstream stream_ ABSL_GUARDED_BY(stream_mutex_) = nullptr;
  std::unique_ptr<Launcher> launcher_ ABSL_GUARDED_BY(stream_mutex_);

  mutable Mutex health_mutex_;
  absl::Status health_ ABSL_GUARDED_BY(health_mutex_);
};

struct OpenGpus {
  Mutex mutex;
  std::map<int, std::unique_ptr<CudaGpu>> by_ordinal ABSL_GUARDED_BY(mutex);
};

}  // namespace

absl::StatusOr<Gpu*> Gpu::Get(int ordinal) {
  // Never destroyed: at exit the driver may have shut down already.
  static auto* const open = new OpenGpus;
  const MutexLock lock(open->mutex);
  if (!open->by_ordinal.contains(ordinal)) {
    ASSIGN_OR_RETURN(Card card, CardOf(ordinal));
    auto gpu = std::make_unique<CudaGpu>(std::move(card));
    RETURN_IF_ERROR(gpu->Open());
    open->by_ordinal.emplace(ordinal, std::move(gpu));
  }
  return open->by_ordinal.at(ordinal).get();
}

absl::StatusOr<uint64_t> FreeMemory(Gpu& gpu, double timeout) {
  size_t free = 0;
  size_t total = 0;
  RETURN_IF_ERROR(
      gpu.Run([&](Stream) { return CUDA_CALL(cuMemGetInfo, &free, &total); },
              {}, timeout));
  return free;
}

absl::Status DropStacks(Gpu& gpu, double timeout) {
  // The driver takes them again for a kernel that needs them.
  return gpu.Run(
      [](Stream) { return CUDA_CALL(cuCtxSetLimit, CU_LIMIT_STACK_SIZE, 0); },
      {}, timeout);
}

absl::Status DriverCopy(Gpu& gpu, const CopyJob& row, double timeout) {
  const auto enqueue = [&](Stream stream) {
    return CUDA_CALL(cuMemcpyDtoDAsync, AddressOf(row.to), AddressOf(row.from),
                     row.width, static_cast<CUstream>(stream));
  };
  return gpu.Run(enqueue, {}, timeout);
}

}  // namespace unstick::gpu
