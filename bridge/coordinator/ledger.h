// The lasting record of runs, epochs and versions. docs/formats.md describes
// the file. A write that returns OK has been synced to disk. Not thread-safe.
#ifndef UNSTICK_BRIDGE_COORDINATOR_LEDGER_H_
#define UNSTICK_BRIDGE_COORDINATOR_LEDGER_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/file.h"
#include "base/status.h"
#include "bridge/coordinator/sqlite.h"
#include "model/definition.h"
#include "unstick/v1/model.pb.h"

namespace unstick {

struct RunRecord {
  std::string name;
  uint64_t epoch = 0;
  // Null, and number 0, until the first commit.
  std::shared_ptr<const Definition> definition;
  v1::Version current;
};

class Ledger {
 public:
  // Creates it if need be, and keeps other processes out of the directory.
  static absl::StatusOr<Ledger> Open(const std::filesystem::path& directory);

  const std::string& id() const { return id_; }

  absl::StatusOr<std::vector<RunRecord>> ReadRuns();
  absl::StatusOr<std::vector<v1::Version>> ReadVersions(const std::string& run,
                                                        uint64_t after,
                                                        uint64_t limit);

  absl::Status WriteEpoch(const std::string& run, uint64_t epoch);
  // The commit point. `definition` is null if it has not changed.
  absl::Status WriteVersion(const v1::Version& version,
                            const Definition* definition);

 private:
  Ledger(Descriptor lock, Database database)
      : lock_(std::move(lock)), database_(std::move(database)) {}
  absl::Status Prepare(const std::filesystem::path& path);

  Descriptor lock_;
  Database database_;
  std::string id_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_LEDGER_H_
