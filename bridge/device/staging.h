// Rings and buckets. Each has one owner and is never passed on, since a stalled
// client may still write to it. Thread-safe.
#ifndef UNSTICK_BRIDGE_DEVICE_STAGING_H_
#define UNSTICK_BRIDGE_DEVICE_STAGING_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <utility>

#include "base/mutex.h"
#include "bridge/device/device.h"

namespace unstick {

class Staging {
 public:
  // What the subscribers' staging there may take in all.
  using Budget = std::function<uint64_t(Location)>;

  // A subscriber's staging is budgeted, and given back once it is idle.
  enum class Use : uint8_t { kFixed, kSubscriber };

  // One buffer, which is kept from use to use, since fresh ones are slow.
  class Area {
   public:
    explicit Area(Staging& staging, Use use = Use::kFixed);
    Area(const Area&) = delete;
    Area& operator=(const Area&) = delete;
    ~Area();

    // One caller at a time.
    absl::StatusOr<std::shared_ptr<SharedBuffer>> Get(uint64_t size,
                                                      Location location);
    // Smaller where the budget is short, so that nobody waits for room.
    absl::StatusOr<std::shared_ptr<SharedBuffer>> GetUpTo(uint64_t size,
                                                          Location location);
    // The next Get gives another buffer.
    void Forget();

   private:
    Staging& staging_;
  };

  Staging(Device& device, Budget budget)
      : device_(device), budget_(std::move(budget)) {}

  // While released, a buffer on the GPU lasts only as long as it is in use.
  void SetReleased(bool released);
  bool released() const;
  uint64_t BytesInUse() const;
  void FreeIdle();

 private:
  // What an area has.
  struct Content {
    Use use = Use::kFixed;
    std::weak_ptr<SharedBuffer> buffer = {};
    std::shared_ptr<SharedBuffer> kept = {};
    Clock::time_point used = {};
  };

  Device& device_;
  const Budget budget_;
  Mutex sizing_;  // One GetUpTo at a time, so that each sees the others.
  mutable Mutex mutex_;
  std::map<const Area*, Content> areas_ ABSL_GUARDED_BY(mutex_);
  bool released_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_DEVICE_STAGING_H_
