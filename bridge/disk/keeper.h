// Writes this sidecar's part of each new version to disk, and reads parts back
// when the coordinator asks. It has a thread of its own, and pins no buffer
// while it waits for the disk, so no step waits for the disk either.
// Thread-safe, and no call waits.
#ifndef UNSTICK_BRIDGE_DISK_KEEPER_H_
#define UNSTICK_BRIDGE_DISK_KEEPER_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "base/mailbox.h"
#include "bridge/device/staging.h"
#include "bridge/disk/weights_dir.h"
#include "bridge/sidecar/weight_store.h"

namespace unstick {

class Keeper {
 public:
  using Send = std::function<void(v1::AttendRequest)>;

  // The longest that a stop goes on writing.
  static constexpr double kLastWriteSeconds = 600;

  static absl::StatusOr<std::unique_ptr<Keeper>> Start(
      const std::string& directory, uint64_t kept, Device& device,
      Staging& staging, WeightStore& store);
  // Waits until the current versions are on disk.
  ~Keeper();

  // The sidecar has joined the coordinator of this ledger.
  void NoteLedger(std::string id);
  void Restore(v1::Restore order, Send answer);
  // Why a version that waits for the disk could not be written. Or empty.
  std::string Failure() const;

 private:
  struct Setback {
    Clock::time_point retry_at;
    double pause = 0;
    std::string failure;
  };

  Keeper(WeightsDir directory, Device& device, Staging& staging,
         WeightStore& store)
      : directory_(std::move(directory)),
        device_(device),
        store_(store),
        window_(staging) {}

  void Run();
  void SaveAll(bool last);
  void TrySave(const WeightStore::Unsaved& version, Setback& setback);
  absl::Status Save(const WeightStore::Unsaved& version);
  absl::Status CheckWorthSaving(const WeightStore::Unsaved& version);
  v1::Restored Answer(const v1::Restore& order);
  absl::Status Read(const std::filesystem::path& path, const v1::Restore& order,
                    v1::Restored& answer);

  WeightsDir directory_;
  Device& device_;
  WeightStore& store_;
  Staging::Area window_;
  std::map<std::string, Setback> setbacks_;  // By run.
  // By draft, for a coordinator that asks again: the buffer may be in use.
  std::map<uint64_t, v1::Restored> answers_;
  std::string ledger_id_;

  mutable std::mutex mutex_;
  std::string failure_;  // Under `mutex_`.
  Mailbox<std::function<void()>> errands_;
  Clock::time_point give_up_at_;  // Set before `stopping_`.
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_DISK_KEEPER_H_
