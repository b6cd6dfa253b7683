// gpu::Gpu over the CUDA driver: one stream, and waits with deadlines.
#include <map>
#include <mutex>
#include <utility>

#include "base/text.h"
#include "base/wait.h"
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
    return Within([&] {
      return CUDA_CALL(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
    });
  }

  const Card& card() const override { return card_; }

  absl::Status Health() const override {
    const std::lock_guard lock(health_mutex_);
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
    const std::lock_guard lock(stream_mutex_);
    if (launcher_ != nullptr) return absl::OkStatus();
    const absl::Status loaded = Within([&] { return LoadAndCheck(timeout); });
    if (!loaded.ok()) launcher_ = nullptr;
    return loaded;
  }

  absl::StatusOr<std::vector<Tally>> RunPass(std::span<const PassJob> jobs,
                                             Draw draw,
                                             double timeout) override {
    return RunPassAndGather(jobs, draw, nullptr, {}, timeout);
  }

  absl::StatusOr<std::vector<Tally>> RunPassAndGather(
      std::span<const PassJob> jobs, Draw draw, const std::byte* chunk,
      std::span<uint32_t> picks, double timeout) override {
    const std::lock_guard lock(stream_mutex_);
    RETURN_IF_ERROR(LoadKernels(timeout));
    const auto enqueue = [&](Stream) {
      return launcher_->EnqueuePass(jobs, draw, chunk, picks, stream_);
    };
    RETURN_IF_ERROR(Run(enqueue, {}, timeout));
    return launcher_->Results(jobs.size(), picks);
  }

  absl::Status Copy(std::span<const CopyJob> jobs, Direction direction,
                    double timeout) override {
    if (direction == Direction::kOnGpu) RETURN_IF_ERROR(LoadKernels(timeout));
    const auto enqueue = [&](Stream) {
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
    const std::lock_guard lock(stream_mutex_);
    RETURN_IF_ERROR(Health());
    return Within([&] {
      absl::Status status = enqueue(stream_);
      // Also after a failure, since some of the work may be on the stream.
      const absl::Status finished = Await(stream_, check, timeout, "its work");
      if (!finished.ok()) {
        // That work may yet write anywhere, so nothing more can be trusted.
        const std::lock_guard marking(health_mutex_);
        health_ = finished;
        context_.stuck = true;
      }
      status.Update(finished);
      return status;
    });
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

  absl::Status LoadAndCheck(double timeout) {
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
        [&](const PassJob& job, Draw draw) -> std::optional<Tally> {
          const auto tallies = RunPass({&job, 1}, draw, timeout);
          failure = tallies.status();
          return tallies.ok() ? std::optional(tallies->front()) : std::nullopt;
        });
    if (agrees || !failure.ok()) return failure;
    return Internal("the CUDA kernel fails its self-check on {}",
                    Printable(card_.name));
  }

  const Card card_;
  Context context_;

  std::recursive_mutex stream_mutex_;
  CUstream stream_ = nullptr;
  std::unique_ptr<Launcher> launcher_;

  mutable std::mutex health_mutex_;
  absl::Status health_;
};

}  // namespace

absl::StatusOr<Gpu*> Gpu::Get(int ordinal) {
  // Never destroyed: at exit the driver may have shut down already.
  static auto* const open = new std::map<int, std::unique_ptr<CudaGpu>>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (!open->contains(ordinal)) {
    ASSIGN_OR_RETURN(Card card, CardOf(ordinal));
    auto gpu = std::make_unique<CudaGpu>(std::move(card));
    RETURN_IF_ERROR(gpu->Open());
    open->emplace(ordinal, std::move(gpu));
  }
  return open->at(ordinal).get();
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
