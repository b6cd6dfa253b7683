#include "bridge/sidecar/staged_load.h"

#include <algorithm>

namespace unstick {

absl::Status StagedLoad::Start(const Lease& lease, std::span<const Want> wants,
                               Location location) {
  End(/*succeeded=*/true);
  if (wants.empty()) return absl::OkStatus();
  for (auto& area : areas_) {
    if (area == nullptr)
      area = std::make_shared<Staging::Area>(sidecar_.staging,
                                             Staging::Use::kSubscriber);
  }
  const Manifest& manifest = lease.definition->manifest;
  uint64_t bytes = 0;
  for (const Want& want : wants) {
    bytes += RoundUp(ElementCount(*want.region) *
                         SizeOf(manifest.tensors()[want.tensor].served_dtype()),
                     64);
  }
  size_ = std::min(bytes, sidecar_.bucket_size);
  ASSIGN_OR_RETURN(const auto first, areas_[0]->GetUpTo(size_, location));
  size_ = std::min(size_, first->size());
  lease_ = &lease;
  location_ = location;
  windows_ = CutIntoWindows(manifest, wants, size_);
  RequestWindows();
  return absl::OkStatus();
}

void StagedLoad::RequestWindows() {
  for (; requested_ < windows_.size() && shares_.size() < kBuffers;
       ++requested_) {
    shares_.push_back(sidecar_.subscriptions.Subscribe(
        {lease_->run, lease_->definition_number, lease_->definition,
         windows_[requested_].parts},
        {lease_->draft, areas_[requested_ % kBuffers], size_, location_}));
  }
}

StagedLoad::Next StagedLoad::TakeNext() {
  if (next_ > 0) shares_.pop_front();
  RequestWindows();
  return {*shares_.front(), windows_[next_++].Wants()};
}

void StagedLoad::End(bool succeeded) {
  // A window that nobody waits for may yet land in its buffer.
  if (!succeeded && !shares_.empty()) areas_ = {};
  shares_.clear();
  windows_.clear();
  next_ = requested_ = 0;
}

}  // namespace unstick
