// Brings one subscriber its slices, batch by batch, out of the sidecar's own
// shards and its copy of the declared slices. What the client can map is read
// in place, and the rest is packed into buckets. Slices that are in neither
// come last.
#ifndef UNSTICK_BRIDGE_SIDECAR_DELIVERY_H_
#define UNSTICK_BRIDGE_SIDECAR_DELIVERY_H_

#include <absl/container/flat_hash_map.h>

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "bridge/sidecar/delta_source.h"
#include "bridge/sidecar/slices.h"
#include "bridge/sidecar/staged_load.h"

namespace unstick {

class Delivery {
 public:
  struct Client {
    bool shared = false;  // Else the weights go inside the messages.
    Location location = Location::kHost;
  };

  Delivery(const Sidecar& sidecar, DeltaSource& deltas,
           const Cancelled& cancelled);

  // Waits for the subscription's copy, if there is a subscription. The lease
  // and the slices must last until End.
  absl::Status Start(const Lease& lease, Slices& slices,
                     const std::vector<bool>& needed, Client client,
                     std::optional<LocalWeights> own,
                     Subscriptions::Share* subscription);
  // After a batch that is lent, only once it has been taken.
  absl::Status Next(v1::Batch& batch);
  // Works ahead while the subscriber copies. A failure comes out later.
  void Overlap();
  // Whether all that the subscriber read was the version's.
  absl::Status Confirm();
  void End(bool succeeded);

  // The next batch names its pieces even if they are the same.
  void ForgetPlan() { plan_ = {}; }

  const Supplies& supplies() const { return now_.supplies; }
  uint64_t bytes() const { return plan_.bytes; }
  uint64_t bytes_fetched() const { return plan_.bytes_fetched; }
  bool is_staged() const { return !plan_.staged.empty(); }
  // Spent waiting for other sidecars, since the last call.
  double TakeTransferSeconds() { return std::exchange(transfer_seconds_, 0); }

 private:
  // What a load takes from one of its supplies.
  struct Reading {
    std::shared_ptr<const Holding> layout;
    bool in_place = false;
    std::vector<Move> moves;
    WholeExtents recorded;
    std::vector<Move>
        to_digest;  // In place: those whose digests are not known.
  };
  // One batch: all of a reading in place, or else one of its buckets.
  struct Step {
    size_t supply = 0;
    Bucket bucket = {};
  };
  // It is kept, so that a step costs no planning.
  struct CopyPlan {
    std::optional<std::vector<bool>> needed;
    std::array<Reading, 2> readings;
    std::vector<Want> staged;
    uint64_t packed_bytes = 0;  // With room for padding.
    uint64_t bytes = 0;
    uint64_t bytes_fetched = 0;

    uint64_t slot_size = 0;
    std::vector<Step> steps;
    bool client_has_pieces =
        false;  // Of the only batch, which is read in place.
  };
  // From Start to End.
  struct Progress {
    const Lease* lease = nullptr;
    Slices* slices = nullptr;
    Client client;
    Supplies supplies;
    // For each supply, its buffer if that is read in place.
    std::array<std::shared_ptr<const SharedBuffer>, 2> in_place;
    std::shared_ptr<SharedBuffer> ring;
    std::shared_ptr<const Copy> window;
    std::map<uint64_t, std::pair<BufferServer::Ticket, v1::SharedBuffer>>
        shared;
    size_t ready = 0;  // These two count steps.
    size_t sent = 0;
    bool in_place_digested = false;
    absl::flat_hash_map<size_t, uint64_t>
        lacking;  // Elements, by staged slice.
    absl::Status failure;
  };

  absl::StatusOr<std::shared_ptr<const Copy>> Await(
      Subscriptions::Share& share);
  absl::Status UpdatePlan(const std::vector<bool>& needed);
  absl::Status TakeRing();
  void ExpectRecorded(const WholeExtents& recorded, const Copy& copy);
  absl::Status Share(const SharedBuffer& buffer, v1::Batch& batch);
  absl::Status MakeReady();
  absl::Status NextStep(v1::Batch& batch);
  absl::Status NextWindow(v1::Batch& batch);
  absl::Status DigestInPlace();
  // With a shared ring, one is with the subscriber while the next is packed.
  uint64_t slots() const { return now_.client.shared ? 2 : 1; }
  uint64_t SlotOf(size_t step) const {
    return step % slots() * plan_.slot_size;
  }

  const Sidecar& sidecar_;
  DeltaSource& deltas_;
  const Cancelled& cancelled_;
  Staging::Area ring_;
  StagedLoad staged_;
  CopyPlan plan_;
  Progress now_;
  double transfer_seconds_ = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_DELIVERY_H_
