#include "bridge/stats/records.h"

#include <spdlog/spdlog.h>

namespace unstick {
namespace {

constexpr uint64_t kFormat = 1;
constexpr char kRecordsTable[] =
    "CREATE TABLE IF NOT EXISTS records (run TEXT NOT NULL, kind INTEGER NOT "
    "NULL, number INTEGER NOT NULL, record BLOB NOT NULL, PRIMARY KEY (run, "
    "kind, number))";

uint64_t NumberOf(RecordKind kind) { return static_cast<uint64_t>(kind); }

absl::Status Prepare(Database& database, const std::string& ledger_id) {
  for (const char* sql :
       {"PRAGMA journal_mode = WAL", "PRAGMA synchronous = NORMAL",
        "PRAGMA journal_size_limit = 8388608",
        "CREATE TABLE IF NOT EXISTS ledger (id TEXT NOT NULL)",
        kRecordsTable}) {
    RETURN_IF_ERROR(database.Run(sql));
  }
  std::string known;
  RETURN_IF_ERROR(
      database.Run("SELECT id FROM ledger", {}, [&](const Database::Row& row) {
        known = row.Bytes(0);
        return absl::OkStatus();
      }));
  if (known == ledger_id) return absl::OkStatus();
  if (!known.empty()) {
    spdlog::warn("dropping the statistics of a ledger that is gone");
  }
  return database.Transact([&]() -> absl::Status {
    RETURN_IF_ERROR(
        database.Run(fmt::format("PRAGMA user_version = {}", kFormat)));
    RETURN_IF_ERROR(database.Run("DELETE FROM records"));
    RETURN_IF_ERROR(database.Run("DELETE FROM ledger"));
    return database.Run("INSERT INTO ledger VALUES (?)", {ledger_id});
  });
}

}  // namespace

absl::StatusOr<std::unique_ptr<Records>> Records::Open(
    const std::filesystem::path& directory, const std::string& ledger_id) {
  const std::filesystem::path path = directory / "statistics.sqlite";
  ASSIGN_OR_RETURN(Database database, Database::Open(path, "the statistics"));
  const absl::StatusOr<uint64_t> format =
      database.ReadNumber("PRAGMA user_version");
  if (!format.ok()) {
    return Refused("{}; without that file only past figures are lost",
                   MessageOf(format.status()));
  }
  if (*format > kFormat) {
    return Refused(
        "the statistics {} have format {}, and this release reads up to {}: "
        "upgrade Unstick",
        path.native(), *format, kFormat);
  }
  RETURN_IF_ERROR(Prepare(database, ledger_id));
  return std::unique_ptr<Records>(
      new Records(std::make_shared<Database>(std::move(database))));
}

absl::Status Records::Put(const std::string& run, RecordKind kind,
                          uint64_t number, std::string_view bytes) {
  const MutexLock turn(using_);
  return database_->Run("REPLACE INTO records VALUES (?, ?, ?, ?)",
                        {run, NumberOf(kind), number, Database::Blob{bytes}});
}

absl::StatusOr<std::optional<std::string>> Records::Get(const std::string& run,
                                                        RecordKind kind,
                                                        uint64_t number) {
  const MutexLock turn(using_);
  std::optional<std::string> bytes;
  RETURN_IF_ERROR(database_->Run(
      "SELECT record FROM records WHERE run = ? AND kind = ? AND number = ?",
      {run, NumberOf(kind), number}, [&](const Database::Row& row) {
        bytes = row.Bytes(0);
        return absl::OkStatus();
      }));
  return bytes;
}

absl::Status Records::Erase(const std::string& run, RecordKind kind,
                            uint64_t first, uint64_t last) {
  const MutexLock turn(using_);
  return database_->Run(
      "DELETE FROM records WHERE run = ? AND kind = ? AND number BETWEEN ? AND "
      "?",
      {run, NumberOf(kind), first, last});
}

absl::Status Records::EraseAll(const std::string& run) {
  const MutexLock turn(using_);
  return database_->Run("DELETE FROM records WHERE run = ?", {run});
}

absl::StatusOr<std::vector<uint64_t>> Records::Newest(const std::string& run,
                                                      RecordKind kind,
                                                      uint64_t count) {
  const MutexLock turn(using_);
  std::vector<uint64_t> numbers;
  RETURN_IF_ERROR(database_->Run(
      "SELECT number FROM records WHERE run = ? AND kind = ? ORDER BY number "
      "DESC LIMIT ?",
      {run, NumberOf(kind), count}, [&](const Database::Row& row) {
        numbers.push_back(row.Number(0));
        return absl::OkStatus();
      }));
  return numbers;
}

absl::Status Records::Transact(
    const std::function<absl::Status(Records&)>& body) {
  const MutexLock turn(using_);
  Records within(database_);
  return database_->Transact([&] { return body(within); });
}

}  // namespace unstick
