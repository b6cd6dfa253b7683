// A subscriber's slices, matched against one definition: how to send them, and
// what their digests must be.
#ifndef UNSTICK_BRIDGE_SIDECAR_SLICES_H_
#define UNSTICK_BRIDGE_SIDECAR_SLICES_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bridge/device/device.h"
#include "bridge/sidecar/weight_store.h"
#include "unstick/v1/weights.pb.h"

namespace unstick {

class Slices {
 public:
  static absl::StatusOr<Slices> Match(std::shared_ptr<const Storage> storage,
                                      std::shared_ptr<const Layout> layout);

  const Storage* storage() const { return storage_.get(); }
  size_t count() const { return tensors_.size(); }
  uint64_t tensor_count() const { return tensor_count_; }
  uint64_t bytes() const { return bytes_; }
  uint64_t stream_size() const { return stream_.back().end(); }

  // The pieces that read all slices straight from the version's buffer.
  void AddSharedPieces(v1::Batch& batch) const;

  // Puts one chunk of the slices' stream into the batch, with its pieces.
  absl::Status FillChunk(Device& device, const SharedBuffer& stored,
                         uint64_t offset, uint64_t size,
                         v1::Batch& batch) const;

  absl::StatusOr<std::vector<Digest>> Digests(
      Device& device, const SharedBuffer& stored,
      const StoredVersion& version) const;

  // The quoted names of the slices whose 16 bytes in `reported` are wrong.
  std::vector<std::string> Mismatches(std::span<const Digest> expected,
                                      std::string_view reported) const;

 private:
  std::shared_ptr<const Storage> storage_;
  std::shared_ptr<const Layout> layout_;
  std::vector<size_t> tensors_;
  std::vector<StreamEntry> stream_;
  uint64_t tensor_count_ = 0;
  uint64_t bytes_ = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_SLICES_H_
