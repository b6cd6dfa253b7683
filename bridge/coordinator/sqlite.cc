#include "bridge/coordinator/sqlite.h"

#include <spdlog/spdlog.h>
#include <sqlite3.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace unstick {
namespace {

int Bind(sqlite3_stmt* statement, int position, const Database::Value& value) {
  if (const auto* number = std::get_if<uint64_t>(&value)) {
    return sqlite3_bind_int64(
        statement, position,
        static_cast<int64_t>(std::min<uint64_t>(*number, INT64_MAX)));
  }
  if (const auto* text = std::get_if<std::string_view>(&value)) {
    return sqlite3_bind_text64(statement, position, text->data(), text->size(),
                               SQLITE_STATIC, SQLITE_UTF8);
  }
  const std::string_view bytes = std::get<Database::Blob>(value).bytes;
  return sqlite3_bind_blob64(statement, position, bytes.data(), bytes.size(),
                             SQLITE_STATIC);
}

// A copy from a backup may be open to others, and SQLite would pass that on to
// the files that it makes beside it.
void MakePrivate(const std::filesystem::path& database) {
  for (const char* suffix : {"", "-wal", "-shm"}) {
    const std::string path = database.native() + suffix;
    struct stat info = {};
    if (stat(path.c_str(), &info) != 0 ||
        (info.st_mode & (S_IRWXG | S_IRWXO)) == 0 ||
        chmod(path.c_str(), info.st_mode & S_IRWXU) == 0) {
      continue;
    }
    spdlog::warn(
        "{}", MessageOf(SystemError("cannot keep other users out of", path)));
  }
}

}  // namespace

uint64_t Database::Row::Number(int column) const {
  return sqlite3_column_int64(statement_, column);
}

std::string Database::Row::Bytes(int column) const {
  const auto* data =
      static_cast<const char*>(sqlite3_column_blob(statement_, column));
  return {data, data + sqlite3_column_bytes(statement_, column)};
}

void Database::Close::operator()(sqlite3* handle) const {
  sqlite3_close(handle);
}

absl::StatusOr<Database> Database::Open(const std::filesystem::path& path,
                                        std::string_view what) {
  Database database;
  database.name_ = fmt::format("{} {}", what, path.native());
  sqlite3* handle = nullptr;
  const int result = sqlite3_open(path.c_str(), &handle);
  database.handle_.reset(handle);
  if (result != SQLITE_OK) return database.LastError();
  MakePrivate(path);
  // Outlasts someone's look with the sqlite3 shell.
  sqlite3_busy_timeout(handle, 2000);
  return database;
}

std::string Database::path() const {
  return sqlite3_db_filename(handle_.get(), "main");
}

absl::Status Database::Run(
    const std::string& sql, std::initializer_list<Value> values,
    const std::function<absl::Status(const Row&)>& on_row) {
  sqlite3_stmt* statement = nullptr;
  if (sqlite3_prepare_v2(handle_.get(), sql.c_str(), -1, &statement, nullptr) !=
      SQLITE_OK) {
    return LastError();
  }
  const std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> owner(
      statement, sqlite3_finalize);
  int position = 0;
  for (const Value& value : values) {
    if (Bind(statement, ++position, value) != SQLITE_OK) return LastError();
  }
  int result = SQLITE_OK;
  while ((result = sqlite3_step(statement)) == SQLITE_ROW) {
    if (on_row) RETURN_IF_ERROR(on_row(Row(statement)));
  }
  return result == SQLITE_DONE ? absl::OkStatus() : LastError();
}

absl::StatusOr<uint64_t> Database::ReadNumber(const std::string& sql) {
  uint64_t number = 0;
  RETURN_IF_ERROR(Run(sql, {}, [&](const Row& row) {
    number = row.Number(0);
    return absl::OkStatus();
  }));
  return number;
}

absl::Status Database::Transact(const std::function<absl::Status()>& body) {
  RETURN_IF_ERROR(Run("BEGIN IMMEDIATE"));
  absl::Status status = body();
  if (status.ok()) status = Run("COMMIT");
  // After some errors SQLite has rolled back already.
  if (!status.ok()) Run("ROLLBACK").IgnoreError();
  return status;
}

absl::Status Database::LastError() const {
  const int code = sqlite3_errcode(handle_.get());
  std::string text =
      fmt::format("{}: {}", name_, sqlite3_errmsg(handle_.get()));
  // SQLite's own words for these two name no cause.
  const int cause = code == SQLITE_IOERR || code == SQLITE_CANTOPEN
                        ? sqlite3_system_errno(handle_.get())
                        : 0;
  if (cause != 0) text += ": " + std::generic_category().message(cause);
  const bool full = code == SQLITE_FULL || cause == ENOSPC;
  return {
      full ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal,
      text};
}

}  // namespace unstick
