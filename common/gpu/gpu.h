// One GPU, as sidecars, links and clients use it. No CUDA header is needed to
// include this.
#ifndef UNSTICK_GPU_GPU_H_
#define UNSTICK_GPU_GPU_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "kernels/core/copy.h"
#include "kernels/core/pass.h"

namespace unstick::gpu {

// In place of a GPU's number.
inline constexpr int kHost = -1;

enum class ComputeMode : uint8_t { kDefault, kExclusive, kProhibited };

struct Card {
  int ordinal = 0;  // As this process counts, under CUDA_VISIBLE_DEVICES.
  std::string name;
  std::string uuid;  // As nvidia-smi shows it: the same in every process.
  uint64_t memory = 0;
  int architecture = 0;  // 90 for sm_90.
  ComputeMode compute_mode = ComputeMode::kDefault;
  bool mig = false;  // It is one instance of a divided GPU.
  bool mps = false;  // Processes reach it through an MPS server.
};

// These make no context, so they take none of a GPU's memory. The driver is
// libcuda.so.1, or the file that UNSTICK_CUDA_DRIVER names.
absl::StatusOr<int> CountCards();
absl::StatusOr<Card> CardOf(int ordinal);
absl::StatusOr<int> OrdinalOfPointer(const void* pointer);
// The newest CUDA that the driver runs, and this build's: 12020 for 12.2.
absl::StatusOr<int> DriverVersion();
int BuildVersion();
// For each address in host memory, the GPU for which it is pinned, or kHost. In
// a process that has not started the driver, it starts none.
std::vector<int> PinnedFor(std::span<const void* const> pointers);

// Memory that kernels can address, for as long as this lives.
class Memory {
 public:
  virtual ~Memory() = default;

  virtual std::byte* data() const = 0;
  virtual uint64_t size() const = 0;
  virtual int fd() const = 0;  // -1 unless it came from Allocate.
};

enum class Direction : uint8_t { kOnGpu, kToGpu, kToHost };

// A CUstream or cudaStream_t. Null is the legacy default stream.
using Stream = void*;

// Thread-safe, and leaves the calling thread's context as it was. A call with a
// timeout returns once its work has finished on the GPU.
class Gpu {
 public:
  // It shares the primary context with PyTorch, and lasts as long as the
  // process.
  static absl::StatusOr<Gpu*> Get(int ordinal);

  virtual ~Gpu() = default;
  virtual const Card& card() const = 0;

  // Not OK after an error that only a new process can recover from.
  virtual absl::Status Health() const = 0;

  // Other processes map it with its descriptor and its size, which may be
  // more than was asked for.
  virtual absl::StatusOr<std::unique_ptr<Memory>> Allocate(uint64_t size) = 0;
  virtual absl::StatusOr<std::unique_ptr<Memory>> Import(int fd, uint64_t size,
                                                         bool writable) = 0;
  virtual absl::StatusOr<std::unique_ptr<Memory>> Pin(
      std::span<std::byte> host) = 0;
  // For pages that are mapped read-only.
  virtual absl::StatusOr<std::unique_ptr<Memory>> PinForReading(
      std::span<std::byte> /*host*/) {
    return Refused("read-only memory cannot be pinned");
  }

  // Waits for the work that the caller has put on its stream so far.
  virtual absl::Status AwaitStream(Stream stream, double timeout) = 0;

  // Loads the kernels, and compares the pass with the reference. The calls
  // below do so by themselves the first time.
  virtual absl::Status LoadKernels(double timeout) = 0;
  // One launch each, except for copies to or from the host.
  virtual absl::StatusOr<std::vector<Tally>> RunPass(
      std::span<const PassJob> jobs, Draw draw, double timeout) = 0;
  virtual absl::Status Copy(std::span<const CopyJob> jobs, Direction direction,
                            double timeout) = 0;
  // Replaces each pick of kernels/core/gather.h with the bits that it names.
  virtual absl::Status Gather(const std::byte* chunk, std::span<uint32_t> picks,
                              double timeout) = 0;

  // Both of those, with one wait.
  virtual absl::StatusOr<std::vector<Tally>> RunPassAndGather(
      std::span<const PassJob> jobs, Draw draw, const std::byte* chunk,
      std::span<uint32_t> picks, double timeout) {
    RETURN_IF_ERROR(Gather(chunk, picks, timeout));
    return RunPass(jobs, draw, timeout);
  }

  // Calls `enqueue` with the context current, and waits for what it put on the
  // stream. An error from `check`, which is polled meanwhile, ends the wait.
  virtual absl::Status Run(const std::function<absl::Status(Stream)>& enqueue,
                           const std::function<absl::Status()>& check,
                           double timeout) = 0;
};

// What no process has taken.
absl::StatusOr<uint64_t> FreeMemory(Gpu& gpu, double timeout);
// Gives back the stacks that a context starts with for each of the GPU's
// threads, which our kernels do not use. Only for a process of Unstick's own.
absl::Status DropStacks(Gpu& gpu, double timeout);
// The driver's own copy, as a yardstick.
absl::Status DriverCopy(Gpu& gpu, const CopyJob& row, double timeout);
// Whether one GPU can read the other's memory.
absl::StatusOr<bool> CanReadPeer(int ordinal, int peer);

}  // namespace unstick::gpu

#endif  // UNSTICK_GPU_GPU_H_
