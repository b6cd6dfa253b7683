// All that a sidecar knows of its device: shared buffers and the fused pass,
// which also does all its copying.
#ifndef UNSTICK_BRIDGE_DEVICE_DEVICE_H_
#define UNSTICK_BRIDGE_DEVICE_DEVICE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/status.h"
#include "gpu/gpu.h"
#include "kernels/core/gather.h"
#include "kernels/core/pass.h"

namespace unstick {

enum class Location : uint8_t { kHost, kGpu };
enum class ClientAccess : uint8_t { kReadOnly, kWritable };

// Memory that other processes can map through a descriptor.
class SharedBuffer {
 public:
  virtual ~SharedBuffer() = default;

  // The address for a pass's jobs, which the host must not follow.
  virtual std::byte* data() const = 0;
  // Null on a GPU.
  virtual std::byte* host_data() const = 0;
  virtual uint64_t size() const = 0;
  virtual int fd() const = 0;

  Location location() const {
    return host_data() != nullptr ? Location::kHost : Location::kGpu;
  }
  // No other buffer of this process ever has it.
  uint64_t id() const { return id_; }

 private:
  static inline std::atomic<uint64_t> count = 0;
  const uint64_t id_ = ++count;
};

// A descriptor of the buffer, for another process.
absl::StatusOr<Descriptor> DescriptorOf(const SharedBuffer& buffer,
                                        ClientAccess access);

// Thread-safe. Each call returns once its work has finished.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string Name() const = 0;
  virtual std::string KernelName() const = 0;
  // Null for the CPU, which takes only Location::kHost.
  virtual const gpu::Card* card() const = 0;

  // The memory that this process could use at most.
  virtual uint64_t Capacity(Location location) const = 0;
  // What no process has taken of its GPU. The CPU has none.
  virtual absl::StatusOr<uint64_t> FreeOnGpu() { return 0; }
  // Of all buffers that exist.
  virtual uint64_t BytesOnGpu() const = 0;
  // Not OK once only a new process can use the device again.
  virtual absl::Status Health() const = 0;

  // The buffer may be larger, and must not outlive the device.
  virtual absl::StatusOr<std::unique_ptr<SharedBuffer>> Allocate(
      uint64_t size, Location location, ClientAccess access) = 0;

  // Another sidecar's buffer, for reading. The descriptor may then be closed.
  virtual absl::StatusOr<std::unique_ptr<SharedBuffer>> Import(
      int fd, uint64_t size, Location location) = 0;

  // The jobs' pointers lie in this device's buffers, at either location.
  virtual absl::StatusOr<std::vector<Tally>> RunPass(
      std::span<const PassJob> jobs, Draw draw) = 0;

  // The same, and replaces each pick of kernels/core/gather.h, in the chunk at
  // `offset`, with the bits that it names.
  virtual absl::StatusOr<std::vector<Tally>> RunPassAndGather(
      std::span<const PassJob> jobs, Draw draw, const SharedBuffer& buffer,
      uint64_t offset, std::span<uint32_t> picks);

  // Where its links send and receive.
  Location home() const {
    return card() != nullptr ? Location::kGpu : Location::kHost;
  }
  // The best place for the buffers of a client that can use this GPU.
  Location LocationFor(const std::string& gpu) const {
    return card() != nullptr && card()->uuid == gpu ? Location::kGpu
                                                    : Location::kHost;
  }
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_DEVICE_DEVICE_H_
