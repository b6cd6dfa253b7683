// Keeps this sidecar's part of each run in three pooled buffers: the current
// version, the draft, and an older version that is leased. The coordinator says
// which drafts those are. While more are leased, it borrows extra buffers from
// what is left of the budget. A pinned version has one more of its own.
// Thread-safe.
//
// Only a Pin keeps a buffer from reuse, and pins last for one pass inside the
// sidecar. A client that stalls holds a lease, which can be overruled.
#ifndef UNSTICK_BRIDGE_SIDECAR_WEIGHT_STORE_H_
#define UNSTICK_BRIDGE_SIDECAR_WEIGHT_STORE_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "bridge/device/device.h"
#include "bridge/sidecar/storage.h"

namespace unstick {

class WeightStore {
 public:
  static constexpr size_t kBuffersPerRun = 3;

  struct Pinned {
    // By itself, this keeps the memory alive but not its content.
    std::shared_ptr<const SharedBuffer> buffer;
    std::shared_ptr<const Storage> storage;
  };
  using Pin = std::shared_ptr<const Pinned>;

  struct DraftAccess {
    Pin draft;
    Pin previous;  // Null unless the current version is laid out alike.
  };

  struct Settings {
    Location location = Location::kHost;
    uint64_t budget = 0;
    uint64_t ring_bytes = 0;  // Reckoned for each publisher.
    // If `location` is the GPU: the budget for what is set aside on the host.
    uint64_t host_budget = 0;
    uint64_t most_runs = UINT64_MAX;  // With buffers, which cost descriptors.
  };
  // A committed draft that is not on disk yet.
  struct Unsaved {
    v1::WeightsLabel label;
    uint64_t draft = 0;
    std::shared_ptr<const Storage> storage;
    bool for_pin = false;  // Then it may have a file already.
  };
  using OnEviction = std::function<void(uint64_t draft)>;

  WeightStore(Device& device, Settings settings);
  ~WeightStore();

  const Settings& settings() const { return settings_; }
  uint64_t BytesInUse();
  uint64_t BytesOnGpu(const std::string& run);
  // Whether the budget has room for a publisher of shards of that size.
  absl::Status CheckBudget(const std::string& run, uint64_t size);
  // If a run that is in use has no room for shards of that size, has unused
  // runs give way, but only if that is enough. The coordinator must be told.
  std::vector<v1::Eviction> MakeRoom(const std::string& run, uint64_t size);
  // Those of which it may not have heard.
  std::vector<v1::Eviction> UnconfirmedEvictions();
  // Gives the draft of a pinned version room of its own, unless it has that.
  absl::Status SecurePinned(const std::string& run, uint64_t draft);

  // What the runs' buffers and SetAside leave of the budget there.
  uint64_t SpareBytes(Location location);
  // Counts host memory against the budget while the result lives. Null if there
  // is no room. A publisher that comes later has the better right to it.
  std::shared_ptr<const void> SetAside(uint64_t bytes);
  bool IsOverdrawn();
  void FreeIdle();

  // A coordinator that has restarted knows of none of the weights.
  void StartTerm(uint32_t term);
  void Apply(const v1::Retain& retain);
  void Forget(const v1::Deletion& deletion);
  // Whether it has anything of the run, or is about to.
  bool Knows(const std::string& run);
  bool IsPinned(const std::string& run, uint64_t version);

  // Counts a publisher against the budget, for as long as the result lives.
  std::shared_ptr<const void> AddPublisher(const std::string& run);

  // Checks the budget and gives the open draft a buffer, if it has none. If all
  // are leased and the budget has no other, waits until `patience` and then
  // takes the oldest version's. Returns the seconds for which leases held it
  // up.
  absl::StatusOr<double> PrepareDraft(
      const std::string& run, uint64_t draft,
      const std::shared_ptr<const Storage>& storage, Clock::time_point patience,
      const Cancelled& cancelled, const OnEviction& on_eviction);
  // Fails once the draft has ended.
  absl::StatusOr<DraftAccess> AccessDraft(const std::string& run,
                                          uint64_t draft);

  // Of a committed draft. If it succeeds, the buffer has held that draft ever
  // since the commit.
  absl::StatusOr<Pin> Access(const std::string& run, uint64_t draft);

  // While the result lives, a draft takes that one's buffer only if the run has
  // no other, and may not have more.
  std::shared_ptr<const void> Spare(const std::string& run, uint64_t draft);

  // From now on, each run's newest commit and its pinned versions are unsaved
  // until they are settled. Such a draft outlasts its coordinator, and its
  // buffer is the last that a new draft takes. So is one that is being saved,
  // while the result lives.
  void TrackUnsaved();
  std::vector<Unsaved> ListUnsaved();
  std::shared_ptr<const void> Saving(const std::string& run, uint64_t draft);
  void Settle(const Unsaved& version);

  // Gives a draft that comes from disk a buffer, which only AccessRestore can
  // reach until EndRestore. One at a time. kUnavailable if all are busy, and
  // kAborted once the coordinator no longer wants it.
  absl::Status BeginRestore(const std::string& run, uint64_t draft,
                            const std::shared_ptr<const Storage>& storage);
  absl::StatusOr<Pin> AccessRestore(const std::string& run);
  void EndRestore(const std::string& run, bool whole);

  // New buffers go there. Versions that are elsewhere are moved, except for a
  // draft that is open, which a later call moves.
  absl::Status MoveTo(Location location);

 private:
  struct Slab;
  struct Pool;
  struct Share {
    uint64_t bytes = 0;
    uint64_t runs = 0;
  };

  const std::shared_ptr<Pool>& PoolOf(const std::string& run)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void TakePins(Pool& pool) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Pin PinSlab(const std::shared_ptr<Slab>& slab)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Before what is set aside.
  uint64_t BudgetLeft(Location location) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<const void> TakeFromBudget(uint64_t bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Share ShareOfOthers(const std::string& run) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t Needed(const Pool& pool, uint64_t size, uint64_t publishers) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Fits(const Pool& pool, uint64_t needed, Share others) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckFits(const std::string& run, const Pool& pool,
                         uint64_t size, uint64_t publishers) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Secure(const std::string& run, Slab& slab)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Reserve(const std::string& run, uint64_t size)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status GiveBuffer(Pool& pool, const std::shared_ptr<Slab>& taken)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Device& device_;
  const Settings settings_;
  Mutex moving_ ABSL_ACQUIRED_BEFORE(mutex_);  // One MoveTo at a time.
  Mutex mutex_;
  Location location_ ABSL_GUARDED_BY(mutex_);
  uint32_t term_ ABSL_GUARDED_BY(mutex_) = 0;
  bool tracks_unsaved_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<uint64_t> set_aside_ = 0;
  // One that is empty goes, unless somebody else has a pointer to it.
  std::map<std::string, std::shared_ptr<Pool>> pools_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_WEIGHT_STORE_H_
