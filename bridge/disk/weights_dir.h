// The files under --weights-dir: ledger-ID/run-NAME/part-N/version-V.weights.
//
// Sidecars that share the directory have nothing lasting to tell them apart,
// and need nothing: any of them can serve any part. So each locks whichever
// part of a run is free. Thread-safe, but the calls that write or claim a part
// must come one at a time for each run.
#ifndef UNSTICK_BRIDGE_DISK_WEIGHTS_DIR_H_
#define UNSTICK_BRIDGE_DISK_WEIGHTS_DIR_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/file.h"
#include "base/mutex.h"
#include "unstick/v1/cluster.pb.h"

namespace unstick {

class WeightsDir {
 public:
  using IsPinned = std::function<bool(uint64_t version)>;

  // Creates it if need be. `kept` versions of each run stay in a part, beside
  // those that are pinned.
  static absl::StatusOr<std::unique_ptr<WeightsDir>> Open(
      const std::filesystem::path& root, uint64_t kept);

  // The file appears whole or not at all, and only then do older ones go.
  absl::Status Put(const v1::WeightsLabel& label, uint64_t origin,
                   const std::function<absl::Status(const File&)>& write,
                   const IsPinned& is_pinned);
  // Fails unless that much can be written and still leave room for a ledger.
  absl::Status CheckRoom(uint64_t bytes) const;

  // Offers `read` the version's file in each part that no other sidecar has,
  // until it accepts one. That part is then this sidecar's.
  absl::Status Get(
      const v1::WeightsLabel& label,
      const std::function<absl::Status(const std::filesystem::path&)>& read);
  // Where this sidecar's part has or would have it. Empty if it has no part.
  std::filesystem::path OwnFile(const v1::WeightsLabel& label);
  // Lets other sidecars have its part of that run, once the result has gone.
  std::shared_ptr<const void> Release(const std::string& run);

  // Adds the files of the label's run to `answer`.
  void Survey(v1::WeightsLabel label, v1::Surveyed& answer);
  // The versions before this one that have a file in some part.
  std::set<uint64_t> Older(const v1::WeightsLabel& label) const;
  // The folders of other ledgers.
  std::vector<std::string> Foreign(const std::string& ledger_id) const;

  // Removes the older files of each part that no other sidecar has.
  void PruneParts(const v1::WeightsLabel& newest, const IsPinned& is_pinned);
  // Removes the folders of runs that have been deleted.
  absl::Status Remove(const std::string& ledger_id,
                      std::span<const v1::Deletion> deletions) const;

 private:
  struct Claim {
    std::filesystem::path part;
    Descriptor lock;
  };

  WeightsDir(std::filesystem::path root, uint64_t kept)
      : root_(std::move(root)), kept_(kept) {}

  std::filesystem::path FolderOf(const v1::WeightsLabel& label) const;
  // Empty if it has none.
  std::filesystem::path OwnPart(const v1::WeightsLabel& label);
  void TakePart(const std::string& run, Claim claim);
  absl::StatusOr<std::filesystem::path> ClaimPart(const v1::WeightsLabel& label,
                                                  uint64_t origin);
  void Prune(const std::filesystem::path& part, uint64_t newest,
             const IsPinned& is_pinned);
  void SetDoomed(const std::filesystem::path& file, bool doomed);
  bool IsDoomed(const std::filesystem::path& file);

  const std::filesystem::path root_;
  const uint64_t kept_;
  Mutex mutex_;
  // By run.
  std::map<std::string, std::shared_ptr<Claim>> claims_ ABSL_GUARDED_BY(mutex_);
  // Files that may be about to go, though a pin has come since that was
  // decided.
  std::set<std::filesystem::path> doomed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_DISK_WEIGHTS_DIR_H_
