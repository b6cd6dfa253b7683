// The files under --weights-dir: ledger-ID/run-NAME/part-N/version-V.weights.
//
// Sidecars that share the directory have nothing lasting to tell them apart,
// and need nothing: any of them can serve any part. So each locks whichever
// part of a run is free. Not thread-safe.
#ifndef UNSTICK_BRIDGE_DISK_WEIGHTS_DIR_H_
#define UNSTICK_BRIDGE_DISK_WEIGHTS_DIR_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/file.h"
#include "unstick/v1/cluster.pb.h"

namespace unstick {

class WeightsDir {
 public:
  // Creates it if need be. `kept` versions of each run stay in a part.
  static absl::StatusOr<WeightsDir> Open(const std::filesystem::path& root,
                                         uint64_t kept);

  // The file appears whole or not at all, and only then do older ones go.
  absl::Status Put(const v1::WeightsLabel& label, uint64_t origin,
                   const std::function<absl::Status(const File&)>& write);
  // Fails unless that much can be written and still leave room for a ledger.
  absl::Status CheckRoom(uint64_t bytes) const;

  // Offers `read` the version's file in each part that no other sidecar has,
  // until it accepts one. That part is then this sidecar's.
  absl::Status Get(
      const v1::WeightsLabel& label,
      const std::function<absl::Status(const std::filesystem::path&)>& read);

  // The versions before this one that have a file in some part.
  std::set<uint64_t> Older(const v1::WeightsLabel& label) const;
  // The folders of other ledgers.
  std::vector<std::string> Foreign(const std::string& ledger_id) const;

 private:
  struct Claim {
    std::filesystem::path part;
    Descriptor lock;
  };

  WeightsDir(std::filesystem::path root, uint64_t kept)
      : root_(std::move(root)), kept_(kept) {}

  std::filesystem::path FolderOf(const v1::WeightsLabel& label) const;
  // Empty if it has none.
  std::filesystem::path OwnPart(const std::filesystem::path& run);
  absl::StatusOr<std::filesystem::path> ClaimPart(const v1::WeightsLabel& label,
                                                  uint64_t origin);
  void Prune(const std::filesystem::path& part, uint64_t newest) const;

  std::filesystem::path root_;
  uint64_t kept_;
  std::map<std::filesystem::path, Claim> claims_;  // By the run's folder.
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_DISK_WEIGHTS_DIR_H_
