// The file of statistics: bytes by run, kind and number. It lies beside the
// ledger, so that it never holds up a commit. A write survives a crash of the
// process, but is not synced. Thread-safe.
#ifndef UNSTICK_BRIDGE_STATS_RECORDS_H_
#define UNSTICK_BRIDGE_STATS_RECORDS_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/mutex.h"
#include "base/text.h"
#include "bridge/coordinator/sqlite.h"

namespace unstick {

// The numbers are stored. docs/formats.md says what each holds.
enum class RecordKind : uint8_t {
  kTotals = 1,
  kTensors = 2,
  kBase = 3,
  kStages = 4,
  kMismatch = 5,
  kReportIds = 6,
};

class Records {
 public:
  static absl::StatusOr<std::unique_ptr<Records>> Open(
      const std::filesystem::path& directory, const std::string& ledger_id);

  // Replaces what was there.
  absl::Status Put(const std::string& run, RecordKind kind, uint64_t number,
                   std::string_view bytes);
  absl::StatusOr<std::optional<std::string>> Get(const std::string& run,
                                                 RecordKind kind,
                                                 uint64_t number);
  // Parses it into a message, and returns whether there was one.
  template <typename Message>
  absl::StatusOr<bool> Read(const std::string& run, RecordKind kind,
                            uint64_t number, Message& message) {
    ASSIGN_OR_RETURN(const auto bytes, Get(run, kind, number));
    if (!bytes || message.ParseFromString(*bytes)) return bytes.has_value();
    return WrongBits("the statistics of run {} are damaged", Quoted(run));
  }
  // From `first` to `last`, inclusive.
  absl::Status Erase(const std::string& run, RecordKind kind, uint64_t first,
                     uint64_t last);
  absl::Status EraseAll(const std::string& run);
  // The highest `count` numbers that are in use, descending.
  absl::StatusOr<std::vector<uint64_t>> Newest(const std::string& run,
                                               RecordKind kind, uint64_t count);

  // All of the calls in `body` or none, with no other thread's in between. It
  // must make them on the records that it is given: these wait until it is
  // done.
  absl::Status Transact(const std::function<absl::Status(Records&)>& body);

 private:
  explicit Records(std::shared_ptr<Database> database)
      : database_(std::move(database)) {}

  Mutex using_;  // Turns on the connection to the file.
  const std::shared_ptr<Database> database_ ABSL_GUARDED_BY(using_);
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_RECORDS_H_
