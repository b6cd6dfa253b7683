#include "bridge/coordinator/ledger.h"

#include "base/text.h"
#include "proto/convert.h"

namespace unstick {
namespace {

constexpr uint64_t kApplicationId = 0x556E7374;  // "Unst"
constexpr uint64_t kFormat = 1;

absl::Status CreateTables(Database& database) {
  for (const std::string& sql : {
           fmt::format("PRAGMA application_id = {}", kApplicationId),
           fmt::format("PRAGMA user_version = {}", kFormat),
           std::string("CREATE TABLE identity (id TEXT NOT NULL)"),
           std::string("CREATE TABLE runs (name TEXT PRIMARY KEY, epoch "
                       "INTEGER NOT NULL)"),
           std::string(
               "CREATE TABLE launches (run TEXT NOT NULL, epoch INTEGER NOT "
               "NULL, complete INTEGER NOT NULL, PRIMARY KEY (run, epoch))"),
           std::string("CREATE TABLE definitions (run TEXT PRIMARY KEY, record "
                       "BLOB NOT NULL)"),
           std::string("CREATE TABLE versions (run TEXT NOT NULL, number "
                       "INTEGER NOT NULL, record BLOB NOT NULL, PRIMARY KEY "
                       "(run, number)) WITHOUT ROWID"),
       }) {
    RETURN_IF_ERROR(database.Run(sql));
  }
  return database.Run("INSERT INTO identity VALUES (?)", {RandomId()});
}

absl::Status Parse(const std::string& bytes, const std::string& run,
                   google::protobuf::Message& message) {
  if (message.ParseFromString(bytes)) return absl::OkStatus();
  return WrongBits("the ledger's record of run {} is damaged", Quoted(run));
}

}  // namespace

absl::StatusOr<Ledger> Ledger::Open(const std::filesystem::path& directory) {
  std::error_code error;
  std::filesystem::create_directories(directory, error);
  if (error) {
    return Refused("cannot create the state directory {}: {}",
                   directory.native(), error.message());
  }
  absl::StatusOr<Descriptor> lock = LockFile(directory / "ledger.lock");
  if (absl::IsAlreadyExists(lock.status())) {
    return Refused(
        "another coordinator, or another sidecar with one inside, is using the "
        "state directory {}: stop it, join it with --join, or choose another "
        "--state-dir",
        directory.native());
  }
  RETURN_IF_ERROR(lock.status());
  const std::filesystem::path path = directory / "ledger.sqlite";
  ASSIGN_OR_RETURN(Database database, Database::Open(path, "the ledger"));
  Ledger ledger(*std::move(lock), std::move(database));
  RETURN_IF_ERROR(ledger.Prepare(path));
  return ledger;
}

absl::Status Ledger::Prepare(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const uint64_t tables,
                   database_.ReadNumber("SELECT count(*) FROM sqlite_master"));
  ASSIGN_OR_RETURN(const uint64_t application,
                   database_.ReadNumber("PRAGMA application_id"));
  ASSIGN_OR_RETURN(const uint64_t format,
                   database_.ReadNumber("PRAGMA user_version"));
  if (tables > 0 && application != kApplicationId) {
    return Refused("{} is not an Unstick ledger", path.native());
  }
  if (format > kFormat) {
    return Refused(
        "the ledger {} has format {}, and this release reads up to {}: upgrade "
        "Unstick",
        path.native(), format, kFormat);
  }
  RETURN_IF_ERROR(database_.Run("PRAGMA journal_mode = WAL"));
  RETURN_IF_ERROR(database_.Run("PRAGMA synchronous = FULL"));
  if (tables == 0) {
    RETURN_IF_ERROR(
        database_.Transact([&] { return CreateTables(database_); }));
  }
  RETURN_IF_ERROR(
      database_.Run("CREATE TABLE IF NOT EXISTS engines (name TEXT PRIMARY "
                    "KEY, record BLOB NOT NULL)"));
  return database_.Run("SELECT id FROM identity", {},
                       [&](const Database::Row& row) {
                         id_ = row.Bytes(0);
                         return absl::OkStatus();
                       });
}

absl::StatusOr<std::map<std::string, RunRecord>> Ledger::ReadRuns() {
  std::map<std::string, RunRecord> runs;
  const auto run_of = [&](const Database::Row& row) -> RunRecord& {
    RunRecord& run = runs[row.Bytes(0)];
    run.name = row.Bytes(0);
    return run;
  };
  RETURN_IF_ERROR(database_.Run("SELECT run, epoch, complete FROM launches", {},
                                [&](const Database::Row& row) {
                                  run_of(row).launches[row.Number(1)] =
                                      row.Number(2) != 0;
                                  return absl::OkStatus();
                                }));
  RETURN_IF_ERROR(database_.Run(
      "SELECT name, epoch, definitions.record, (SELECT record FROM versions "
      "WHERE versions.run = name ORDER BY number DESC LIMIT 1) FROM runs "
      "LEFT JOIN definitions ON definitions.run = name",
      {}, [&](const Database::Row& row) -> absl::Status {
        RunRecord& run = run_of(row);
        run.epoch = row.Number(1);
        RETURN_IF_ERROR(Parse(row.Bytes(3), run.name, run.current));
        run.current.set_ledger_id(id_);
        v1::Definition message;
        RETURN_IF_ERROR(Parse(row.Bytes(2), run.name, message));
        absl::StatusOr<Definition> definition = FromProto(message);
        RETURN_IF_ERROR(WithContext("the ledger's run " + Quoted(run.name),
                                    definition.status()));
        run.definition = std::make_shared<Definition>(*std::move(definition));
        return absl::OkStatus();
      }));
  return runs;
}

absl::StatusOr<std::vector<v1::Version>> Ledger::ReadVersions(
    const std::string& run, uint64_t after, uint64_t limit) {
  std::vector<v1::Version> versions;
  RETURN_IF_ERROR(
      database_.Run("SELECT record FROM versions WHERE run = ? AND number > ? "
                    "ORDER BY number LIMIT ?",
                    {run, after, limit}, [&](const Database::Row& row) {
                      return Parse(row.Bytes(0), run, versions.emplace_back());
                    }));
  for (v1::Version& version : versions) version.set_ledger_id(id_);
  return versions;
}

absl::StatusOr<std::vector<v1::EngineSpec>> Ledger::ReadEngines() {
  std::vector<v1::EngineSpec> specs;
  RETURN_IF_ERROR(database_.Run(
      "SELECT name, record FROM engines", {}, [&](const Database::Row& row) {
        if (specs.emplace_back().ParseFromString(row.Bytes(1))) {
          return absl::OkStatus();
        }
        return WrongBits("the ledger's record of engine {} is damaged",
                         Quoted(row.Bytes(0)));
      }));
  return specs;
}

absl::Status Ledger::WriteEngine(const std::string& name,
                                 const v1::EngineSpec* spec) {
  if (spec == nullptr) {
    return database_.Run("DELETE FROM engines WHERE name = ?", {name});
  }
  return database_.Run("REPLACE INTO engines VALUES (?, ?)",
                       {name, Database::Blob{spec->SerializeAsString()}});
}

absl::Status Ledger::WriteLaunch(const std::string& run, uint64_t epoch,
                                 bool complete) {
  return database_.Run("REPLACE INTO launches VALUES (?, ?, ?)",
                       {run, epoch, static_cast<uint64_t>(complete)});
}

absl::Status Ledger::WriteCommit(const std::string& run, uint64_t epoch,
                                 const v1::Version* version,
                                 const Definition* definition) {
  return database_.Transact([&]() -> absl::Status {
    if (definition != nullptr) {
      RETURN_IF_ERROR(database_.Run(
          "REPLACE INTO definitions VALUES (?, ?)",
          {run, Database::Blob{ToProto(*definition).SerializeAsString()}}));
    }
    if (version != nullptr) {
      RETURN_IF_ERROR(
          database_.Run("INSERT INTO versions VALUES (?, ?, ?)",
                        {run, version->number(),
                         Database::Blob{version->SerializeAsString()}}));
    }
    RETURN_IF_ERROR(database_.Run(
        "DELETE FROM launches WHERE run = ? AND epoch < ?", {run, epoch}));
    return database_.Run("REPLACE INTO runs VALUES (?, ?)", {run, epoch});
  });
}

}  // namespace unstick
