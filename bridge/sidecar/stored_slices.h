// The slices that the sidecar gets for one subscriber at each commit: those
// that it has declared, or else those that it was seen to load.
#ifndef UNSTICK_BRIDGE_SIDECAR_STORED_SLICES_H_
#define UNSTICK_BRIDGE_SIDECAR_STORED_SLICES_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "bridge/sidecar/lease.h"
#include "bridge/sidecar/sidecar.h"

namespace unstick {

class StoredSlices {
 public:
  explicit StoredSlices(const Sidecar& sidecar) : sidecar_(sidecar) {}

  // With null, it goes by the loads again.
  void Declare(std::shared_ptr<const Layout> layout);
  void NoteWholeLoad(std::shared_ptr<const Layout> layout);
  // Parts count from the next EndParts on, so that one load makes one schedule.
  void NotePart(const Layout& layout);
  void EndParts();

  // Subscribes to what the sidecar's own shards lack, unless it has already. It
  // fails if declared slices do not fit the run, and then has no subscription.
  absl::Status Update(const Lease& lease,
                      const std::optional<LocalWeights>& own);
  // Slices are declared, and Update is due even before a load.
  bool IsStale() const;

  bool is_declared() const { return declared_; }
  // Null if there is none.
  Subscriptions::Share* share() const { return share_.get(); }
  // Whether the subscription has all the slices.
  bool suffices() const { return share_ != nullptr && suffices_; }
  // Why there is none, if the sidecar could not or would not store them.
  const std::string& refusal() const { return refusal_; }

 private:
  void Replace(std::shared_ptr<const Layout> layout);

  const Sidecar& sidecar_;
  bool declared_ = false;
  std::shared_ptr<const Layout> layout_;
  Layout new_parts_;
  std::set<std::string> known_parts_;

  // What the subscription was made for. The number is 0 if it is out of date.
  uint64_t definition_number_ = 0;
  std::shared_ptr<const Holding> own_;
  bool others_hold_ = false;
  std::unique_ptr<Subscriptions::Share> share_;
  bool suffices_ = false;
  std::string refusal_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_STORED_SLICES_H_
