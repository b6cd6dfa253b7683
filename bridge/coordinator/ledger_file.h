// The ledger's file: it keeps other coordinators out, makes writes last, and
// knows whether it still can. Thread-safe. No read waits for a write, and no
// write for another's sync.
#ifndef UNSTICK_BRIDGE_COORDINATOR_LEDGER_FILE_H_
#define UNSTICK_BRIDGE_COORDINATOR_LEDGER_FILE_H_

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/file.h"
#include "base/mutex.h"
#include "bridge/coordinator/sqlite.h"

namespace unstick {

class LedgerFile {
 public:
  using Body = std::function<absl::Status(Database&)>;

  // Creates it if need be. `create` then makes the tables.
  static absl::StatusOr<std::unique_ptr<LedgerFile>> Open(
      const std::filesystem::path& directory, const Body& create);

  // It may see a write that has not returned yet.
  absl::Status Read(const Body& body);
  // One transaction. If this returns OK, it has been synced to disk.
  absl::Status Write(const Body& body);

  // Why a write would fail. It does not wait for the disk.
  absl::Status Health();
  // Tries a write if there is reason for doubt, so that Health stays true while
  // nobody commits.
  void Probe();

 private:
  LedgerFile() = default;

  absl::Status WriteAndSync(const Body& body);
  absl::Status CheckInPlace() const;
  absl::Status CheckUsable();

  std::vector<Descriptor> locks_;
  std::string log_path_;  // Of SQLite's write-ahead log.
  std::map<std::string, std::optional<FileId>> files_;  // As they were opened.

  // These two give turns on a connection to the file.
  Mutex writing_;
  Database writer_ ABSL_GUARDED_BY(writing_);
  Mutex reading_;
  Database reader_ ABSL_GUARDED_BY(reading_);

  Mutex mutex_;
  absl::Status broken_ ABSL_GUARDED_BY(mutex_);  // For good.
  absl::Status last_write_ ABSL_GUARDED_BY(mutex_);
  // When each write that is under way began.
  std::multiset<Clock::time_point> under_way_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_LEDGER_FILE_H_
