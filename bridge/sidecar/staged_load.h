// The slices of a load that the sidecar does not store. They pass through three
// buffers, a window at a time, each by a round of its own.
#ifndef UNSTICK_BRIDGE_SIDECAR_STAGED_LOAD_H_
#define UNSTICK_BRIDGE_SIDECAR_STAGED_LOAD_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "bridge/sidecar/lease.h"
#include "bridge/sidecar/sidecar.h"
#include "model/load_plan.h"

namespace unstick {

class StagedLoad {
 public:
  explicit StagedLoad(const Sidecar& sidecar) : sidecar_(sidecar) {}

  // The lease and the wants' regions must last until End.
  absl::Status Start(const Lease& lease, std::span<const Want> wants,
                     Location location);
  bool IsOver() const { return next_ == windows_.size(); }

  struct Next {
    Subscriptions::Share& share;
    std::vector<Want> wants;
  };
  // The buffer of the window before is then free for another.
  Next TakeNext();
  void End(bool succeeded);

 private:
  // One is with the subscriber, and two are on their way.
  static constexpr size_t kBuffers = 3;

  void RequestWindows();

  const Sidecar& sidecar_;
  std::array<std::shared_ptr<Staging::Area>, kBuffers> areas_;

  const Lease* lease_ = nullptr;
  Location location_ = Location::kHost;
  uint64_t size_ = 0;
  std::vector<LoadWindow> windows_;
  size_t next_ = 0;
  size_t requested_ = 0;
  std::deque<std::unique_ptr<Subscriptions::Share>> shares_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_STAGED_LOAD_H_
