#include "bridge/sidecar/slices.h"

#include <algorithm>
#include <set>
#include <utility>

#include "model/selection.h"

namespace unstick {

absl::StatusOr<Slices> Slices::Match(
    std::shared_ptr<const Definition> definition,
    std::shared_ptr<const Layout> layout) {
  Slices slices;
  ASSIGN_OR_RETURN(slices.tensors_, MatchSlices(definition->manifest, *layout));
  slices.tensor_count_ =
      std::set(slices.tensors_.begin(), slices.tensors_.end()).size();
  for (const Shard& slice : layout->shards) {
    const uint64_t count = ElementCount(slice.region);
    slices.whole_.push_back(count == ElementCount(slice.shape));
    slices.bytes_ += count * SizeOf(slice.dtype);
  }
  slices.of_tensor_.resize(slices.count());
  slices.expected_.resize(slices.count());
  slices.definition_ = std::move(definition);
  slices.layout_ = std::move(layout);
  return slices;
}

void Slices::Need(size_t slice) {
  trusted_[slice] = false;
  // A whole tensor is held to the digest that was committed.
  expected_[slice] = whole_[slice] ? of_tensor_[slice] : Digest{};
}

std::vector<bool> Slices::Begin(std::span<const Digest> tensor_digests,
                                bool skip, std::span<const Digest> base,
                                uint64_t least_saved) {
  const bool held = std::exchange(held_, false);
  trusted_.assign(count(), true);
  has_base_.assign(count(), false);
  std::vector<bool> needed(count());
  uint64_t saved = 0;
  for (size_t i = 0; i < count(); ++i) {
    const bool intact = held && (base.empty() || base[i] == expected_[i]);
    has_base_[i] = intact && !base.empty();
    const Digest& now = tensor_digests[tensors_[i]];
    needed[i] = std::exchange(of_tensor_[i], now) != now || !skip || !intact;
    if (!needed[i])
      saved += ElementCount(layout_->shards[i].region) *
               SizeOf(layout_->shards[i].dtype);
  }
  for (size_t i = 0; i < count(); ++i) {
    if (saved < least_saved) needed[i] = true;
    if (needed[i]) Need(i);
  }
  return needed;
}

std::vector<Want> Slices::Wants(const std::vector<bool>& needed) const {
  std::vector<Want> wants;
  for (size_t i = 0; i < count(); ++i) {
    if (needed[i])
      wants.push_back({i, tensors_[i], &layout_->shards[i].region});
  }
  return wants;
}

void Slices::Expect(size_t slice, const Digest& part) {
  if (!whole_[slice]) expected_[slice].Add(part.value());
}

std::vector<bool> Slices::Mismatches(std::span<const Digest> reported) const {
  std::vector<bool> wrong(count());
  for (size_t i = 0; i < count(); ++i) wrong[i] = reported[i] != expected_[i];
  return wrong;
}

bool Slices::Resend(const std::vector<bool>& wrong) {
  for (size_t i = 0; i < count(); ++i) {
    if (wrong[i] && !trusted_[i]) return false;
  }
  for (size_t i = 0; i < count(); ++i) {
    if (wrong[i]) Need(i);
  }
  has_base_.assign(count(), false);
  return true;
}

bool Slices::trusted_any() const {
  return std::find(trusted_.begin(), trusted_.end(), true) != trusted_.end();
}

}  // namespace unstick
