// Brings one subscriber its slices, batch by batch. What this sidecar holds
// where the client can map it is read in place. The rest passes through a ring
// of buckets, which are fetched from other sidecars or packed here.
#ifndef UNSTICK_BRIDGE_SIDECAR_DELIVERY_H_
#define UNSTICK_BRIDGE_SIDECAR_DELIVERY_H_

#include <cstdint>
#include <deque>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bridge/sidecar/delta_source.h"
#include "bridge/sidecar/lease.h"
#include "bridge/sidecar/sidecar.h"
#include "bridge/sidecar/slices.h"

namespace unstick {

// One is with the subscriber, one being checked, and one on its way.
inline constexpr uint64_t kBucketSlots = 3;

class Delivery {
 public:
  struct Client {
    bool shared = false;  // Else the weights go inside the messages.
    Location location = Location::kHost;
  };

  Delivery(const Sidecar& sidecar, DeltaSource& deltas,
           const Cancelled& cancelled);

  // The lease and the slices must last until End.
  absl::Status Start(const Lease& lease, Slices& slices,
                     const std::vector<bool>& needed, Client client);
  // After a batch that is lent, only once it has been taken.
  absl::Status Next(v1::Batch& batch);
  // Works ahead while the subscriber copies. A failure comes out later.
  void Overlap();
  // Whether all that the subscriber read was the version's.
  absl::Status Confirm();
  void End(bool succeeded);

  // The next batch names its pieces even if they are the same.
  void ForgetPlan() { plan_ = {}; }

  uint64_t bytes() const { return plan_.bytes; }
  uint64_t bytes_fetched() const { return plan_.bytes_fetched; }
  // Spent waiting for other sidecars, since the last call.
  double TakeTransferSeconds() { return std::exchange(transfer_seconds_, 0); }

 private:
  struct PlanKey {
    std::shared_ptr<const Holders> holders;
    std::vector<bool> usable;
    std::vector<bool> needed;
    bool in_place = false;

    bool operator==(const PlanKey&) const = default;
  };
  // It is kept, so that a step costs no planning.
  struct Plan {
    PlanKey key;
    std::vector<Move> in_place;
    std::vector<Move> to_digest;  // Those of them in parts of tensors.
    std::vector<Bucket> buckets;
    uint64_t slot_size = 0;
    uint64_t bytes = 0;
    uint64_t bytes_fetched = 0;
    bool client_has_pieces = false;  // Of the batch that is read in place.
  };
  // From Start to End.
  struct Progress {
    const Lease* lease = nullptr;
    Slices* slices = nullptr;
    Client client;
    std::optional<size_t> own;  // This sidecar among the holders.
    std::shared_ptr<const SharedBuffer> stored;
    std::shared_ptr<SharedBuffer> ring;
    std::shared_ptr<SharedBuffer> landing;  // Often the ring itself.
    std::map<uint64_t, std::pair<BufferServer::Ticket, v1::SharedBuffer>>
        shared;
    bool in_place_sent = false;
    bool in_place_digested = false;
    // Counts of buckets.
    size_t requested = 0;
    size_t checked = 0;
    size_t sent = 0;
    std::deque<std::future<v1::Fetched>> answers;
    absl::Status failure;
  };

  // Without the holders that failed, if the others have everything.
  std::optional<std::vector<bool>> WithoutFailed() const;
  absl::Status Blame(size_t holder, const absl::Status& failure);
  void MakePlan(PlanKey key);
  absl::Status TakeStaging();
  absl::Status Share(const SharedBuffer& buffer, v1::Batch& batch);
  absl::Status DigestInPlace();
  void RequestBuckets();
  absl::Status CheckBucket();
  absl::StatusOr<std::vector<Digest>> AwaitBucket(const Bucket& bucket,
                                                  uint64_t offset);
  uint64_t SlotOf(size_t bucket) const {
    return bucket % kBucketSlots * plan_.slot_size;
  }

  const Sidecar& sidecar_;
  DeltaSource& deltas_;
  const Cancelled& cancelled_;
  Staging::Area ring_;
  Staging::Area landing_;
  std::map<std::string, Clock::time_point> failed_;  // Holders, by id.
  Plan plan_;
  Progress now_;
  double transfer_seconds_ = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_DELIVERY_H_
