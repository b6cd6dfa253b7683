#include "bridge/device/staging.h"

#include <malloc.h>

#include <algorithm>
#include <vector>

#include "kernels/core/stream.h"

namespace unstick {

constexpr double kIdleStagingSeconds = 3;
constexpr uint64_t kLeastStaging = 256 << 10;

Staging::Area::Area(Staging& staging, Use use) : staging_(staging) {
  const MutexLock lock(staging_.mutex_);
  staging_.areas_[this].use = use;
}

Staging::Area::~Area() {
  std::shared_ptr<SharedBuffer> freed;  // After the lock.
  const MutexLock lock(staging_.mutex_);
  freed = std::move(staging_.areas_.at(this).kept);
  staging_.areas_.erase(this);
}

absl::StatusOr<std::shared_ptr<SharedBuffer>> Staging::Area::Get(
    uint64_t size, Location location) {
  std::shared_ptr<SharedBuffer> buffer;
  {
    const MutexLock lock(staging_.mutex_);
    buffer = staging_.areas_.at(this).buffer.lock();
  }
  if (buffer == nullptr || buffer->size() < size ||
      buffer->location() != location) {
    buffer = nullptr;
    Forget();
    ASSIGN_OR_RETURN(buffer, staging_.device_.Allocate(
                                 size, location, ClientAccess::kWritable));
  }
  const MutexLock lock(staging_.mutex_);
  Content& content = staging_.areas_.at(this);
  content.buffer = buffer;
  content.used = Clock::now();
  if (!staging_.released_ || location == Location::kHost) content.kept = buffer;
  return buffer;
}

absl::StatusOr<std::shared_ptr<SharedBuffer>> Staging::Area::GetUpTo(
    uint64_t size, Location location) {
  const MutexLock one_at_a_time(staging_.sizing_);
  uint64_t left = staging_.budget_(location);
  {
    const MutexLock lock(staging_.mutex_);
    for (const auto& [area, content] : staging_.areas_) {
      const auto buffer = content.buffer.lock();
      if (area != this && content.use == Use::kSubscriber &&
          buffer != nullptr && buffer->location() == location) {
        left -= std::min(left, buffer->size());
      }
    }
  }
  // The rest is for its other buffers, its messages, and whoever comes next.
  return Get(std::min(size, RoundUp(std::max(kLeastStaging, left / 8), 128)),
             location);
}

void Staging::Area::Forget() {
  const MutexLock lock(staging_.mutex_);
  Content& content = staging_.areas_.at(this);
  content.buffer.reset();
  content.kept = nullptr;
}

void Staging::SetReleased(bool released) {
  const MutexLock lock(mutex_);
  released_ = released;
  for (auto& [area, content] : areas_) {
    if (released && content.kept &&
        content.kept->location() == Location::kGpu) {
      content.kept = nullptr;
    }
  }
}

void Staging::FreeIdle() {
  std::vector<std::shared_ptr<SharedBuffer>> idle;
  {
    const MutexLock lock(mutex_);
    for (auto& [area, content] : areas_) {
      if (content.use != Use::kSubscriber || content.kept == nullptr) continue;
      if (content.kept.use_count() > 1) content.used = Clock::now();
      if (SecondsSince(content.used) < kIdleStagingSeconds) continue;
      idle.push_back(std::move(content.kept));
    }
  }
  // Streamed weights have also passed through the heap.
  if (!idle.empty()) malloc_trim(0);
}

bool Staging::released() const {
  const MutexLock lock(mutex_);
  return released_;
}

uint64_t Staging::BytesInUse() const {
  const MutexLock lock(mutex_);
  uint64_t bytes = 0;
  for (const auto& [area, content] : areas_) {
    if (const auto buffer = content.buffer.lock()) bytes += buffer->size();
  }
  return bytes;
}

}  // namespace unstick
