// All that a sidecar knows of its device: shared buffers and the fused pass.
#ifndef UNSTICK_BRIDGE_DEVICE_DEVICE_H_
#define UNSTICK_BRIDGE_DEVICE_DEVICE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "kernels/core/pass.h"

namespace unstick {

// Device memory that other processes can map through a descriptor.
class SharedBuffer {
 public:
  virtual ~SharedBuffer() = default;

  // An address on the device, which only Device's methods may touch.
  virtual std::byte* data() const = 0;
  virtual uint64_t size() const = 0;
  virtual int fd() const = 0;
};

enum class ClientAccess : uint8_t { kReadOnly, kWritable };

// Thread-safe. Each call returns once its work has finished.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string Name() const = 0;
  virtual std::string KernelName() const = 0;

  // The memory that this process could use at most.
  virtual uint64_t Capacity() const = 0;

  virtual absl::StatusOr<std::unique_ptr<SharedBuffer>> Allocate(
      uint64_t size, ClientAccess access) = 0;

  // The jobs' pointers lie in this device's buffers.
  virtual absl::StatusOr<std::vector<Tally>> RunPass(
      std::span<const PassJob> jobs, Draw draw) = 0;

  virtual absl::Status Upload(std::span<const std::byte> from,
                              std::byte* to) = 0;

  // Fills `to` with runs of `width` bytes that start `pitch` bytes apart.
  virtual absl::Status Download(const std::byte* from, uint64_t width,
                                uint64_t pitch, std::span<std::byte> to) = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_DEVICE_DEVICE_H_
