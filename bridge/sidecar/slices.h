// A subscriber's slices, matched against one definition: which it needs of a
// version, and what their digests must be. It does no I/O.
#ifndef UNSTICK_BRIDGE_SIDECAR_SLICES_H_
#define UNSTICK_BRIDGE_SIDECAR_SLICES_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "model/routes.h"

namespace unstick {

class Slices {
 public:
  static absl::StatusOr<Slices> Match(
      std::shared_ptr<const Definition> definition,
      std::shared_ptr<const Layout> layout);

  const Definition* definition() const { return definition_.get(); }
  size_t count() const { return tensors_.size(); }
  uint64_t tensor_count() const { return tensor_count_; }
  uint64_t bytes() const { return bytes_; }
  const std::string& name(size_t slice) const {
    return layout_->shards[slice].name;
  }
  const Tensor& tensor(size_t slice) const {
    return definition_->manifest.tensors()[tensors_[slice]];
  }
  bool IsWhole(size_t slice) const { return whole_[slice]; }

  // Starts a load, and says which slices to deliver. With `skip`, those of
  // tensors that have not changed since the last good load are left out.
  // `base`, unless empty, has the digests of what the slices hold now. Nothing
  // is left out unless that saves `least_saved` bytes.
  std::vector<bool> Begin(std::span<const Digest> tensor_digests, bool skip,
                          std::span<const Digest> base,
                          uint64_t least_saved = 0);
  // Whether it was shown to hold what the last good load left there.
  bool HasBase(size_t slice) const { return has_base_[slice]; }
  void NotePatched(size_t slice) { trusted_[slice] = true; }
  std::vector<Want> Wants(const std::vector<bool>& needed) const;

  // Adds the digest of a part that was delivered.
  void Expect(size_t slice, const Digest& part);

  std::vector<bool> Mismatches(std::span<const Digest> reported) const;
  // Whether all these were left out or patched. If so, they are now due whole.
  bool Resend(const std::vector<bool>& wrong);
  bool trusted_any() const;
  void MarkHeld() { held_ = true; }

 private:
  void Need(size_t slice);

  std::shared_ptr<const Definition> definition_;
  std::shared_ptr<const Layout> layout_;
  std::vector<size_t> tensors_;
  std::vector<bool> whole_;
  uint64_t tensor_count_ = 0;
  uint64_t bytes_ = 0;

  // Of the last load, for each slice.
  std::vector<Digest> of_tensor_;
  std::vector<Digest> expected_;
  std::vector<bool> has_base_;
  std::vector<bool> trusted_;  // It rests on what the subscriber held.
  bool held_ = false;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_SLICES_H_
