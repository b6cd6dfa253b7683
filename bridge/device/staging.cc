#include "bridge/device/staging.h"

#include <malloc.h>

#include <algorithm>
#include <vector>

#include "kernels/core/stream.h"

namespace unstick {

constexpr double kIdleStagingSeconds = 3;
constexpr uint64_t kLeastStaging = 256 << 10;

Staging::Area::Area(Staging& staging, Use use) : staging_(staging), use_(use) {
  const std::lock_guard lock(staging_.mutex_);
  staging_.areas_.insert(this);
}

Staging::Area::~Area() {
  const std::lock_guard lock(staging_.mutex_);
  staging_.areas_.erase(this);
}

absl::StatusOr<std::shared_ptr<SharedBuffer>> Staging::Area::Get(
    uint64_t size, Location location) {
  std::shared_ptr<SharedBuffer> buffer = buffer_.lock();
  if (buffer == nullptr || buffer->size() < size ||
      buffer->location() != location) {
    buffer = nullptr;
    Forget();
    ASSIGN_OR_RETURN(buffer, staging_.device_.Allocate(
                                 size, location, ClientAccess::kWritable));
  }
  const std::lock_guard lock(staging_.mutex_);
  buffer_ = buffer;
  used_ = Clock::now();
  if (!staging_.released_ || location == Location::kHost) kept_ = buffer;
  return buffer;
}

absl::StatusOr<std::shared_ptr<SharedBuffer>> Staging::Area::GetUpTo(
    uint64_t size, Location location) {
  const std::lock_guard one_at_a_time(staging_.sizing_);
  uint64_t left = staging_.budget_(location);
  {
    const std::lock_guard lock(staging_.mutex_);
    for (const Area* area : staging_.areas_) {
      const auto buffer = area->buffer_.lock();
      if (area != this && area->use_ == Use::kSubscriber && buffer != nullptr &&
          buffer->location() == location) {
        left -= std::min(left, buffer->size());
      }
    }
  }
  // The rest is for its other buffers, its messages, and whoever comes next.
  return Get(std::min(size, RoundUp(std::max(kLeastStaging, left / 8), 128)),
             location);
}

void Staging::Area::Forget() {
  const std::lock_guard lock(staging_.mutex_);
  buffer_.reset();
  kept_ = nullptr;
}

void Staging::SetReleased(bool released) {
  const std::lock_guard lock(mutex_);
  released_ = released;
  for (Area* area : areas_) {
    if (released && area->kept_ && area->kept_->location() == Location::kGpu) {
      area->kept_ = nullptr;
    }
  }
}

void Staging::FreeIdle() {
  std::vector<std::shared_ptr<SharedBuffer>> idle;
  {
    const std::lock_guard lock(mutex_);
    for (Area* area : areas_) {
      if (area->use_ != Use::kSubscriber || area->kept_ == nullptr) continue;
      if (area->kept_.use_count() > 1) area->used_ = Clock::now();
      if (SecondsSince(area->used_) < kIdleStagingSeconds) continue;
      idle.push_back(std::move(area->kept_));
    }
  }
  // Streamed weights have also passed through the heap.
  if (!idle.empty()) malloc_trim(0);
}

bool Staging::released() const {
  const std::lock_guard lock(mutex_);
  return released_;
}

uint64_t Staging::BytesInUse() const {
  const std::lock_guard lock(mutex_);
  uint64_t bytes = 0;
  for (const Area* area : areas_) {
    if (const auto buffer = area->buffer_.lock()) bytes += buffer->size();
  }
  return bytes;
}

}  // namespace unstick
