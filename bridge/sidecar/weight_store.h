// Keeps each run's weights in at most three pooled buffers: the current
// version, the draft, and an older version that is leased. Thread-safe.
//
// Only a Pin keeps a buffer from reuse, and pins last for one pass or copy
// inside the sidecar. A client that stalls holds a lease, which can be ended.
#ifndef UNSTICK_BRIDGE_SIDECAR_WEIGHT_STORE_H_
#define UNSTICK_BRIDGE_SIDECAR_WEIGHT_STORE_H_

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/wait.h"
#include "bridge/coordinator/weight_holder.h"
#include "bridge/device/device.h"
#include "bridge/sidecar/storage.h"

namespace unstick {

// What is known of a version whose weights are held.
struct StoredVersion {
  v1::Version record;
  std::shared_ptr<const Storage> storage;
  std::vector<Digest> tensor_digests;
};

class WeightStore final : public WeightHolder {
 private:
  struct Slab;
  struct Pool;

 public:
  static constexpr size_t kBuffersPerRun = 3;

  // Null, or a buffer that will not be reused while the pointer lives.
  using Pin = std::shared_ptr<const SharedBuffer>;

  struct DraftAccess {
    std::shared_ptr<const Storage> storage;
    Pin draft;
    Pin previous;  // Null unless the current version has the same tensors.
  };

  // The right to read one version, until a deadline. Not thread-safe.
  class Lease {
   public:
    Lease(WeightStore& store, const std::shared_ptr<Slab>& slab,
          double seconds);
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    const StoredVersion& version() const { return *version_; }
    uint64_t buffer_id() const { return buffer_id_; }

    // Fails once the lease is over. If it succeeds, whatever was read from the
    // buffer since the lease began belongs to the version.
    absl::StatusOr<Pin> Access();

   private:
    WeightStore& store_;
    std::weak_ptr<Slab> slab_;
    std::shared_ptr<const StoredVersion> version_;
    uint64_t buffer_id_;
    double seconds_;
    Clock::time_point end_;
  };

  // Each publisher is reckoned with `ring_bytes`.
  WeightStore(Device& device, uint64_t budget, uint64_t ring_bytes);
  ~WeightStore() override;

  uint64_t budget() const { return budget_; }
  uint64_t BytesInUse();

  // Gives the draft a buffer, if it has none. If all are leased, waits until
  // `patience` and then ends the oldest version's leases.
  absl::Status PrepareDraft(const std::string& run, uint64_t draft,
                            Clock::time_point patience,
                            const Cancelled& cancelled);
  // Fails once the draft has ended.
  absl::StatusOr<DraftAccess> AccessDraft(const std::string& run,
                                          uint64_t draft);

  // Null if the version is not held.
  std::unique_ptr<Lease> LeaseVersion(const std::string& run, uint64_t version,
                                      double seconds);

  absl::Status Reserve(const std::string& run, const Manifest& manifest,
                       uint32_t publishers) override;
  void Unreserve(const std::string& run) override;
  void OpenDraft(const std::string& run, uint64_t draft,
                 std::shared_ptr<const Definition> definition) override;
  void DiscardDraft(const std::string& run) override;
  void InstallDraft(const v1::Version& version,
                    std::vector<Digest> tensor_digests) override;
  bool Holds(const std::string& run, uint64_t version) override;

 private:
  // These need the lock.
  Pool& PoolOf(const std::string& run);
  std::shared_ptr<Slab> FindHeld(const std::string& run, uint64_t version);
  Pin PinSlab(const std::shared_ptr<Slab>& slab);

  Device& device_;
  const uint64_t budget_;
  const uint64_t ring_bytes_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::unique_ptr<Pool>> pools_;
  uint64_t last_buffer_id_ = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_WEIGHT_STORE_H_
