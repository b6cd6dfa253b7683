// Writes this sidecar's part of each new version to disk, and reads parts back
// when the coordinator asks. It has threads of its own, and pins no buffer
// while it waits for the disk, so no step waits for the disk, and no run for
// another's files. Thread-safe, and no call waits.
#ifndef UNSTICK_BRIDGE_DISK_DISK_STORE_H_
#define UNSTICK_BRIDGE_DISK_DISK_STORE_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "bridge/device/staging.h"
#include "bridge/disk/run_queues.h"
#include "bridge/disk/weights_dir.h"
#include "bridge/sidecar/weight_store.h"

namespace unstick {

class DiskStore {
 public:
  using Send = std::function<void(v1::ConnectMemberRequest)>;

  // The longest that a stop goes on writing.
  static constexpr double kLastWriteSeconds = 600;

  static absl::StatusOr<std::unique_ptr<DiskStore>> Start(
      const std::string& directory, uint64_t kept, Device& device,
      Staging& staging, WeightStore& store);
  // Waits until the current versions are on disk.
  ~DiskStore();

  // The sidecar has joined a coordinator.
  void TakeWelcome(const v1::Welcome& welcome);
  // That coordinator's orders.
  void Restore(v1::Restore order, Send answer);
  void Delete(const v1::Deletion& deletion);
  void Prune(v1::Prune order);
  // Adds the run's files to `answer`, and sends that.
  void Survey(v1::WeightsLabel run, v1::ConnectMemberRequest answer, Send send);

  // Why a version that waits for the disk could not be written. Or empty.
  std::string Failure();

 private:
  static constexpr int kRunsAtATime = 8;

  struct Setback {
    Clock::time_point retry_at;
    double pause = 0;
    std::string failure;
  };
  struct Run {
    Setback setback;
    // By draft, for a coordinator that asks again: the buffer may be in use.
    std::map<uint64_t, v1::Restored> answers;
  };

  DiskStore(std::unique_ptr<WeightsDir> directory, Device& device,
            Staging& staging, WeightStore& store)
      : directory_(std::move(directory)),
        device_(device),
        staging_(staging),
        store_(store) {}

  void Watch();
  void StartWrites(bool last);
  // These are for the run's own queue.
  void SaveAll(const std::string& run, bool last);
  void TrySave(const WeightStore::Unsaved& version);
  absl::Status Save(const WeightStore::Unsaved& version);
  bool HasFile(const WeightStore::Unsaved& version);
  absl::Status CheckWorthSaving(const WeightStore::Unsaved& version);
  v1::Restored Answer(const v1::Restore& order, const Send& tell);
  absl::Status Read(const std::filesystem::path& path, const v1::Restore& order,
                    const Send& tell, v1::Restored& answer);
  void Remove(const std::string& ledger_id,
              const std::vector<v1::Deletion>& deletions);

  // It is the caller's alone while the result lives.
  absl::StatusOr<std::shared_ptr<SharedBuffer>> TakeWindow(
      const Storage& storage);
  Setback SetbackOf(const std::string& run);

  const std::unique_ptr<WeightsDir> directory_;
  Device& device_;
  Staging& staging_;
  WeightStore& store_;

  Mutex mutex_;
  std::string ledger_id_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Run> runs_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Staging::Area> spare_window_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point give_up_at_;  // Set before `stopping_`.
  std::atomic<bool> stopping_ = false;
  // After all that their tasks use. No survey waits for a write.
  RunQueues surveys_{1};
  RunQueues queues_{kRunsAtATime};
  std::thread thread_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_DISK_DISK_STORE_H_
