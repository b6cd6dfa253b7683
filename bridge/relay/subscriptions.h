// The slices that this sidecar's subscribers want, and its copies of them.
// Those who want the same share one subscription. Thread-safe.
#ifndef UNSTICK_BRIDGE_RELAY_SUBSCRIPTIONS_H_
#define UNSTICK_BRIDGE_RELAY_SUBSCRIPTIONS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "bridge/device/staging.h"
#include "bridge/relay/local_weights.h"
#include "bridge/transport/links.h"

namespace unstick {

class Subscriptions {
  struct Entry;

 public:
  struct Slices {
    std::string run;
    uint64_t definition_number = 0;
    std::shared_ptr<const Definition> definition;
    Holding extents;
  };

  // Where a load is staged, a part of it that is wanted of one draft.
  struct Window {
    uint64_t draft = 0;
    std::shared_ptr<Staging::Area> area = {};
    uint64_t size = 0;
    Location location = Location::kHost;
  };

  // One subscriber's share in a subscription, which ends with the last.
  class Share {
   public:
    Share(Subscriptions& all, std::shared_ptr<Entry> entry);
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share();

    uint64_t number() const;
    // As when the coordinator is lost, or the budget is needed for a trainer.
    bool HasEnded() const;
    // Await passes over the failures that have come so far.
    void ForgetFailures();
    // Null if the deadline comes first.
    absl::StatusOr<std::shared_ptr<const Copy>> Await(
        uint64_t draft, Clock::time_point deadline);

   private:
    Subscriptions& all_;
    const std::shared_ptr<Entry> entry_;
    uint64_t failures_seen_;
  };

  Subscriptions(Device& device, WeightStore& store)
      : device_(device), store_(store) {}

  // kResourceExhausted if the budget has no room for two copies.
  absl::StatusOr<std::unique_ptr<Share>> Subscribe(const Slices& slices);
  std::unique_ptr<Share> Subscribe(const Slices& slices, Window window);

  // As for Links.
  void Resume(Tell tell);
  void Obey(const v1::ConnectMemberResponse& order);
  void Suspend(const absl::Status& reason);

  // For a round's arrivals. Each ends in kWhole, or in kGone once nothing more
  // is written to it.
  absl::StatusOr<std::shared_ptr<Copy>> BeginArrival(
      const v1::Order& order, const v1::Order::Arrival& arrival,
      std::shared_ptr<const Holding> layout);
  void Advance(Copy& copy, Copy::State state);

  // The one that came in that round, in any state. With round 0, the last of
  // that draft that is whole. Null if there is none.
  std::shared_ptr<const Copy> Find(uint64_t subscription, uint64_t draft,
                                   uint64_t round = 0);
  absl::StatusOr<std::shared_ptr<const Definition>> DefinitionOf(
      uint64_t subscription);

  void EndRun(const std::string& run);
  // Ends the newest subscription if the budget no longer has room for all.
  void YieldToTrainers();
  uint64_t BytesInUse();

 private:
  std::shared_ptr<Entry> NewEntry(const Slices& slices, std::string serialized)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Announce(const Entry& entry, bool with_slices)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void End(Entry& entry, const absl::Status& reason)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Device& device_;
  WeightStore& store_;

  Mutex mutex_;                        // It also guards the entries.
  Tell tell_ ABSL_GUARDED_BY(mutex_);  // Null while suspended.
  uint64_t last_number_ ABSL_GUARDED_BY(mutex_) = 0;
  // One that has ended stays until the coordinator has no more orders for it.
  std::map<uint64_t, std::shared_ptr<Entry>> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_RELAY_SUBSCRIPTIONS_H_
