#include "bridge/coordinator/ledger_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "bridge/fault_point.h"

namespace unstick {
namespace {

constexpr uint64_t kApplicationId = 0x556E7374;  // "Unst"
constexpr uint64_t kFormat = 1;
constexpr double kStalledSeconds = 30;
constexpr uint64_t kLittleRoom = 1 << 20;

// The directory itself is locked too, since a file that is never written is the
// first that a cleaner of old files removes.
absl::StatusOr<std::vector<Descriptor>> LockDirectory(
    const std::filesystem::path& directory) {
  std::error_code error;
  std::filesystem::create_directories(directory, error);
  if (error) {
    return Refused("cannot create the state directory {}: {}",
                   directory.native(), error.message());
  }
  std::vector<Descriptor> locks;
  locks.emplace_back(
      open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some file systems lock only files.
  const bool taken =
      flock(locks[0].get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  absl::StatusOr<Descriptor> lock = LockFile(directory / "ledger.lock");
  if (taken || absl::IsAlreadyExists(lock.status())) {
    return Refused(
        "another coordinator, or another sidecar with one inside, is using the "
        "state directory {}: stop it, join it with --join, or choose another "
        "--state-dir",
        directory.native());
  }
  ASSIGN_OR_RETURN(locks.emplace_back(), std::move(lock));
  return locks;
}

bool HasBytes(const std::filesystem::path& path) {
  std::error_code error;
  return std::filesystem::file_size(path, error) > 0 && !error;
}

// A first start that was cut short leaves an empty ledger too, but not `other`.
absl::Status CheckNotEmptied(const std::filesystem::path& path,
                             const std::filesystem::path& other) {
  if (!HasBytes(other)) return absl::OkStatus();
  return Refused(
      "the ledger {} is empty, but {} shows that it has been in use: put a "
      "copy of it back, or remove both to start with no history",
      path.native(), other.native());
}

absl::Status Transact(Database& database, const LedgerFile::Body& body) {
  return database.Transact([&] { return body(database); });
}

absl::Status PrepareLedger(Database& database,
                           const std::filesystem::path& path,
                           const std::filesystem::path& statistics,
                           const LedgerFile::Body& create) {
  ASSIGN_OR_RETURN(const uint64_t tables,
                   database.ReadNumber("SELECT count(*) FROM sqlite_master"));
  ASSIGN_OR_RETURN(const uint64_t application,
                   database.ReadNumber("PRAGMA application_id"));
  ASSIGN_OR_RETURN(const uint64_t format,
                   database.ReadNumber("PRAGMA user_version"));
  if (tables > 0 && application != kApplicationId) {
    return Refused("{} is not an Unstick ledger", path.native());
  }
  if (format > kFormat) {
    return Refused(
        "the ledger {} has format {}, and this release reads up to {}: upgrade "
        "Unstick",
        path.native(), format, kFormat);
  }
  if (tables == 0 && HasBytes(path))
    RETURN_IF_ERROR(CheckNotEmptied(path, statistics));
  RETURN_IF_ERROR(database.Run("PRAGMA journal_mode = WAL"));
  RETURN_IF_ERROR(database.Run("PRAGMA synchronous = FULL"));
  RETURN_IF_ERROR(database.Transact([&]() -> absl::Status {
    if (tables == 0) {
      RETURN_IF_ERROR(database.Run(
          fmt::format("PRAGMA application_id = {}", kApplicationId)));
      RETURN_IF_ERROR(
          database.Run(fmt::format("PRAGMA user_version = {}", kFormat)));
    }
    return create(database);
  }));
  // From here on WriteAndSync syncs the log, outside of SQLite's lock.
  return database.Run("PRAGMA synchronous = NORMAL");
}

}  // namespace

absl::StatusOr<std::unique_ptr<LedgerFile>> LedgerFile::Open(
    const std::filesystem::path& directory, const Body& create) {
  std::unique_ptr<LedgerFile> self(new LedgerFile());
  ASSIGN_OR_RETURN(self->locks_, LockDirectory(directory));
  const std::filesystem::path path = directory / "ledger.sqlite";
  const std::filesystem::path statistics = directory / "statistics.sqlite";
  // Before SQLite sees it, which would remove the log.
  if (FileId::Of(path) && !HasBytes(path)) {
    RETURN_IF_ERROR(CheckNotEmptied(path, statistics));
    RETURN_IF_ERROR(CheckNotEmptied(path, path.native() + "-wal"));
  }
  ASSIGN_OR_RETURN(Database writer, Database::Open(path, "the ledger"));
  RETURN_IF_ERROR(PrepareLedger(writer, path, statistics, create));
  self->log_path_ = writer.path() + "-wal";
  for (const std::string& file : {path.native(), self->log_path_})
    self->files_[file] = FileId::Of(file);
  {
    const MutexLock writing(self->writing_);
    self->writer_ = std::move(writer);
    const MutexLock reading(self->reading_);
    ASSIGN_OR_RETURN(self->reader_, Database::Open(path, "the ledger"));
  }
  // A crash may have left a write that is not synced, and it is served now.
  RETURN_IF_ERROR(self->Write([](Database&) { return absl::OkStatus(); }));
  return self;
}

absl::Status LedgerFile::Read(const Body& body) {
  const MutexLock lock(reading_);
  return body(reader_);
}

absl::Status LedgerFile::CheckInPlace() const {
  for (const auto& [path, id] : files_) {
    if (FileId::Of(path) == id) continue;
    return Internal(
        "the ledger's file {} has been removed or replaced, so no commit would "
        "last: restart the coordinator",
        path);
  }
  return absl::OkStatus();
}

absl::Status LedgerFile::CheckUsable() {
  RETURN_IF_ERROR(CheckInPlace());
  const MutexLock lock(mutex_);
  return broken_;
}

absl::Status LedgerFile::WriteAndSync(const Body& body) {
  RETURN_IF_ERROR(CheckUsable());
  // One of its own, since the kernel reports a failure once to each descriptor.
  const Descriptor log(open(log_path_.c_str(), O_RDWR | O_CLOEXEC));
  if (!log.valid()) return SystemError("cannot open the ledger", log_path_);
  {
    const MutexLock lock(writing_);
    RETURN_IF_ERROR(Transact(writer_, body));
  }
  FaultPoint("ledger.written");
  absl::Status synced = CheckInPlace();
  if (fdatasync(log.get()) != 0) {
    synced = Internal("{}: restart the coordinator",
                      MessageOf(SystemError("cannot sync", log_path_)));
  }
  // What is on disk is then unknown, and later writes would build on it.
  const MutexLock lock(mutex_);
  broken_.Update(synced);
  return broken_;
}

absl::Status LedgerFile::Write(const Body& body) {
  const Clock::time_point start = Clock::now();
  {
    const MutexLock lock(mutex_);
    under_way_.insert(start);
  }
  absl::Status outcome = WriteAndSync(body);
  const MutexLock lock(mutex_);
  under_way_.erase(under_way_.find(start));
  last_write_ = outcome;
  return outcome;
}

absl::Status LedgerFile::Health() {
  RETURN_IF_ERROR(CheckUsable());
  const MutexLock lock(mutex_);
  if (!under_way_.empty() &&
      SecondsSince(*under_way_.begin()) > kStalledSeconds) {
    return TimedOut("a write to the ledger has taken more than {} s",
                    kStalledSeconds);
  }
  return last_write_;
}

void LedgerFile::Probe() {
  std::error_code error;
  const auto space = std::filesystem::space(log_path_, error);
  const bool nearly_full =
      !error && space.capacity > 0 && space.available < kLittleRoom;
  if (!nearly_full && Health().ok()) return;
  // More than a commit writes, so that it does not fit where that did not.
  Write([](Database& database) -> absl::Status {
    RETURN_IF_ERROR(database.Run("CREATE TABLE IF NOT EXISTS probe (bytes)"));
    return database.Run(
        "REPLACE INTO probe (rowid, bytes) VALUES (1, randomblob(32768))");
  }).IgnoreError();
}

}  // namespace unstick
