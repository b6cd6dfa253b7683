// The lasting record of runs, epochs, versions, pins and engines.
// docs/formats.md describes the file. A write that returns OK has been synced
// to disk. Thread-safe, but one run's writes must come one at a time.
#ifndef UNSTICK_BRIDGE_COORDINATOR_LEDGER_H_
#define UNSTICK_BRIDGE_COORDINATOR_LEDGER_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "bridge/coordinator/ledger_file.h"
#include "model/definition.h"
#include "unstick/v1/engines.pb.h"
#include "unstick/v1/model.pb.h"

namespace unstick {

struct RunRecord {
  // A pinned version keeps the definition that it had.
  const std::shared_ptr<const Definition>& DefinitionOf(uint64_t number) const {
    return pins.contains(number) ? pins.at(number) : definition;
  }

  std::string name;
  // As in v1::Deletion. Its epochs are all above it, so that none is that of an
  // earlier run of its name.
  uint64_t incarnation = 0;
  uint64_t epoch =
      0;  // The newest that has committed. Lower ones are shut out.
  // The epochs given out from that one on, and whether all their ranks joined.
  std::map<uint64_t, bool> launches;
  // Null, and number 0, until the first commit.
  std::shared_ptr<const Definition> definition;
  v1::Version current;
  std::map<uint64_t, std::shared_ptr<const Definition>> pins;  // By version.
};

// By name, the incarnation that follows a deleted run.
using Deletions = std::map<std::string, uint64_t>;

class Ledger {
 public:
  // Creates it if need be, and keeps other processes out of the directory. It
  // keeps each run's newest `history` versions, or with 0 all.
  static absl::StatusOr<Ledger> Open(const std::filesystem::path& directory,
                                     uint64_t history);

  const std::string& id() const { return id_; }
  const std::filesystem::path& directory() const { return directory_; }
  LedgerFile& file() { return *file_; }

  // Of the versions below this, only the pinned ones are kept.
  uint64_t FirstKept(uint64_t current) const {
    return history_ > 0 && current > history_ ? current - history_ + 1 : 1;
  }

  absl::StatusOr<std::map<std::string, RunRecord>> ReadRuns();
  // They may include one that is being committed.
  absl::StatusOr<std::vector<v1::Version>> ReadVersions(const std::string& run,
                                                        uint64_t after,
                                                        uint64_t limit);
  // kNotFound if it has no such record.
  absl::StatusOr<v1::Version> ReadVersion(const std::string& run,
                                          uint64_t number);
  absl::StatusOr<Deletions> ReadDeletions();

  absl::Status WriteLaunch(const RunRecord& run, uint64_t epoch, bool complete);

  // The commit point. Each of the last two is null if it has not changed.
  absl::Status WriteCommit(const std::string& run, uint64_t epoch,
                           const v1::Version* version,
                           const Definition* definition);

  // `definition` is null if it is the run's.
  absl::Status WritePin(v1::Version version, const Definition* definition);
  absl::Status ErasePin(const std::string& run, uint64_t number);

  // Only the latest deletions are remembered. Returns the names of those that
  // are forgotten now.
  absl::StatusOr<std::vector<std::string>> DeleteRun(const std::string& run,
                                                     uint64_t next_incarnation);

  absl::StatusOr<std::vector<v1::EngineSpec>> ReadEngines();
  // Null removes it.
  absl::Status WriteEngine(const std::string& name, const v1::EngineSpec* spec);

 private:
  using OnRow = std::function<absl::Status(const Database::Row&)>;

  Ledger() = default;
  absl::Status Select(const std::string& sql,
                      std::initializer_list<Database::Value> values,
                      const OnRow& on_row);
  absl::Status Change(const std::string& sql,
                      std::initializer_list<Database::Value> values);

  std::unique_ptr<LedgerFile> file_;
  std::filesystem::path directory_;
  std::string id_;
  uint64_t history_ = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_LEDGER_H_
