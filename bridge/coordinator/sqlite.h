// As much of SQLite as the coordinator needs, with owned handles and statuses.
#ifndef UNSTICK_BRIDGE_COORDINATOR_SQLITE_H_
#define UNSTICK_BRIDGE_COORDINATOR_SQLITE_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <variant>

#include "base/status.h"

struct sqlite3;
struct sqlite3_stmt;

namespace unstick {

class Database {
 public:
  struct Blob {
    std::string_view bytes;
  };
  using Value = std::variant<uint64_t, std::string_view, Blob>;

  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}
    uint64_t Number(int column) const;
    std::string Bytes(int column) const;

   private:
    sqlite3_stmt* statement_;
  };

  // `what` names it in errors: "the ledger".
  static absl::StatusOr<Database> Open(const std::filesystem::path& path,
                                       std::string_view what);

  // Where SQLite has it, with links followed.
  std::string path() const;

  // The last row's first column, or 0.
  absl::StatusOr<uint64_t> ReadNumber(const std::string& sql);

  // Runs one statement, with a value for each "?".
  absl::Status Run(const std::string& sql,
                   std::initializer_list<Value> values = {},
                   const std::function<absl::Status(const Row&)>& on_row = {});

  // Commits if `body` succeeds, and rolls back otherwise.
  absl::Status Transact(const std::function<absl::Status()>& body);

 private:
  struct Close {
    void operator()(sqlite3* handle) const;
  };
  absl::Status LastError() const;

  std::unique_ptr<sqlite3, Close> handle_;
  std::string name_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_SQLITE_H_
