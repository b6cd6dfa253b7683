// Rings and buckets. Each has one owner and is never passed on, since a stalled
// client may still write to it. Thread-safe.
#ifndef UNSTICK_BRIDGE_DEVICE_STAGING_H_
#define UNSTICK_BRIDGE_DEVICE_STAGING_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <utility>

#include "base/wait.h"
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
    friend Staging;
    Staging& staging_;
    const Use use_;
    std::weak_ptr<SharedBuffer> buffer_;
    std::shared_ptr<SharedBuffer> kept_;
    Clock::time_point used_;
  };

  Staging(Device& device, Budget budget)
      : device_(device), budget_(std::move(budget)) {}

  // While released, a buffer on the GPU lasts only as long as it is in use.
  void SetReleased(bool released);
  bool released() const;
  uint64_t BytesInUse() const;
  void FreeIdle();

 private:
  Device& device_;
  const Budget budget_;
  std::mutex sizing_;  // One GetUpTo at a time, so that each sees the others.
  mutable std::mutex mutex_;
  std::set<Area*> areas_;
  bool released_ = false;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_DEVICE_STAGING_H_
