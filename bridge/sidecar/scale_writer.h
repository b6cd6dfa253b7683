// Writes the scales of fp8 tensors into a draft, since no rank publishes them.
#ifndef UNSTICK_BRIDGE_SIDECAR_SCALE_WRITER_H_
#define UNSTICK_BRIDGE_SIDECAR_SCALE_WRITER_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "bridge/device/device.h"
#include "bridge/sidecar/storage.h"

namespace unstick {

class ScaleWriter {
 public:
  // Null if the storage holds no scale.
  static absl::StatusOr<std::unique_ptr<ScaleWriter>> Of(const Storage& storage,
                                                         Device& device);

  absl::Status Write(Device& device, std::byte* draft) const;

 private:
  struct Fill {
    PassJob job;
    uint64_t offset;  // In the draft.
  };

  // A row of entries for each exponent, which the jobs repeat.
  std::unique_ptr<SharedBuffer> rows_;
  std::vector<Fill> fills_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_SCALE_WRITER_H_
