#include "bridge/coordinator/ledger.h"

#include "base/text.h"
#include "proto/convert.h"

namespace unstick {
namespace {

constexpr uint64_t kDeletionsRemembered = 1000;

// A ledger of an earlier release gets those that it lacks.
absl::Status CreateTables(Database& database) {
  const auto create = [&](const char* table) {
    return database.Run(fmt::format("CREATE TABLE IF NOT EXISTS {}", table));
  };
  RETURN_IF_ERROR(create("identity (id TEXT NOT NULL)"));
  RETURN_IF_ERROR(
      create("runs (name TEXT PRIMARY KEY, epoch INTEGER NOT NULL)"));
  RETURN_IF_ERROR(
      create("launches (run TEXT NOT NULL, epoch INTEGER NOT NULL, complete "
             "INTEGER NOT NULL, PRIMARY KEY (run, epoch))"));
  RETURN_IF_ERROR(
      create("definitions (run TEXT PRIMARY KEY, record BLOB NOT NULL)"));
  RETURN_IF_ERROR(
      create("versions (run TEXT NOT NULL, number INTEGER NOT NULL, record "
             "BLOB NOT NULL, PRIMARY KEY (run, number)) WITHOUT ROWID"));
  RETURN_IF_ERROR(
      create("engines (name TEXT PRIMARY KEY, record BLOB NOT NULL)"));
  RETURN_IF_ERROR(
      create("pins (run TEXT NOT NULL, number INTEGER NOT NULL, definition "
             "BLOB, PRIMARY KEY (run, number))"));
  RETURN_IF_ERROR(
      create("deletions (run TEXT PRIMARY KEY, incarnation INTEGER NOT NULL)"));
  return database.Run(
      "INSERT INTO identity SELECT ? WHERE NOT EXISTS (SELECT * FROM identity)",
      {RandomId()});
}

absl::Status Parse(const std::string& bytes, const std::string& run,
                   google::protobuf::Message& message) {
  if (message.ParseFromString(bytes)) return absl::OkStatus();
  return WrongBits("the ledger's record of run {} is damaged", Quoted(run));
}

absl::StatusOr<std::shared_ptr<const Definition>> ParseDefinition(
    const std::string& bytes, const std::string& run) {
  v1::Definition message;
  RETURN_IF_ERROR(Parse(bytes, run, message));
  absl::StatusOr<Definition> definition = FromProto(message);
  RETURN_IF_ERROR(
      WithContext("the ledger's run " + Quoted(run), definition.status()));
  return std::make_shared<const Definition>(*std::move(definition));
}

absl::Status ReplaceDefinition(Database& database, const std::string& run,
                               const std::string& bytes) {
  RETURN_IF_ERROR(database.Run(
      "UPDATE pins SET definition = (SELECT record FROM definitions WHERE run "
      "= ?1) WHERE run = ?1 AND definition IS NULL",
      {run}));
  return database.Run("REPLACE INTO definitions VALUES (?, ?)",
                      {run, Database::Blob{bytes}});
}

}  // namespace

absl::StatusOr<Ledger> Ledger::Open(const std::filesystem::path& directory,
                                    uint64_t history) {
  Ledger ledger;
  ledger.directory_ = directory;
  ledger.history_ = history;
  ASSIGN_OR_RETURN(ledger.file_, LedgerFile::Open(directory, CreateTables));
  RETURN_IF_ERROR(ledger.Select("SELECT id FROM identity", {},
                                [&](const Database::Row& row) {
                                  ledger.id_ = row.Bytes(0);
                                  return absl::OkStatus();
                                }));
  return ledger;
}

absl::Status Ledger::Select(const std::string& sql,
                            std::initializer_list<Database::Value> values,
                            const OnRow& on_row) {
  return file_->Read(
      [&](Database& database) { return database.Run(sql, values, on_row); });
}

absl::Status Ledger::Change(const std::string& sql,
                            std::initializer_list<Database::Value> values) {
  return file_->Write(
      [&](Database& database) { return database.Run(sql, values); });
}

absl::StatusOr<std::map<std::string, RunRecord>> Ledger::ReadRuns() {
  std::map<std::string, RunRecord> runs;
  const auto run_of = [&](const Database::Row& row) -> RunRecord& {
    RunRecord& run = runs[row.Bytes(0)];
    run.name = row.Bytes(0);
    return run;
  };
  RETURN_IF_ERROR(Select("SELECT run, epoch, complete FROM launches", {},
                         [&](const Database::Row& row) {
                           run_of(row).launches[row.Number(1)] =
                               row.Number(2) != 0;
                           return absl::OkStatus();
                         }));
  RETURN_IF_ERROR(Select(
      "SELECT name, epoch, definitions.record, (SELECT record FROM versions "
      "WHERE versions.run = name ORDER BY number DESC LIMIT 1) FROM runs "
      "LEFT JOIN definitions ON definitions.run = name",
      {}, [&](const Database::Row& row) -> absl::Status {
        RunRecord& run = run_of(row);
        run.epoch = row.Number(1);
        RETURN_IF_ERROR(Parse(row.Bytes(3), run.name, run.current));
        run.current.set_ledger_id(id_);
        ASSIGN_OR_RETURN(run.definition,
                         ParseDefinition(row.Bytes(2), run.name));
        return absl::OkStatus();
      }));
  RETURN_IF_ERROR(Select("SELECT run, number, definition FROM pins", {},
                         [&](const Database::Row& row) -> absl::Status {
                           RunRecord& run = run_of(row);
                           auto& pinned = run.pins[row.Number(1)];
                           pinned = run.definition;
                           const std::string own = row.Bytes(2);
                           if (own.empty()) return absl::OkStatus();
                           ASSIGN_OR_RETURN(pinned,
                                            ParseDefinition(own, run.name));
                           return absl::OkStatus();
                         }));
  ASSIGN_OR_RETURN(const Deletions deletions, ReadDeletions());
  for (const auto& [name, incarnation] : deletions) {
    if (runs.contains(name)) runs.at(name).incarnation = incarnation;
  }
  return runs;
}

absl::StatusOr<std::vector<v1::Version>> Ledger::ReadVersions(
    const std::string& run, uint64_t after, uint64_t limit) {
  std::vector<v1::Version> versions;
  RETURN_IF_ERROR(
      Select("SELECT record FROM versions WHERE run = ? AND number > ? "
             "ORDER BY number LIMIT ?",
             {run, after, limit}, [&](const Database::Row& row) {
               return Parse(row.Bytes(0), run, versions.emplace_back());
             }));
  for (v1::Version& version : versions) version.set_ledger_id(id_);
  return versions;
}

absl::StatusOr<v1::Version> Ledger::ReadVersion(const std::string& run,
                                                uint64_t number) {
  ASSIGN_OR_RETURN(const auto found, ReadVersions(run, number - 1, 1));
  if (!found.empty() && found[0].number() == number) return found[0];
  return NotFound("version {} of run {} is older than --history keeps", number,
                  Quoted(run));
}

absl::StatusOr<Deletions> Ledger::ReadDeletions() {
  Deletions deletions;
  RETURN_IF_ERROR(Select("SELECT run, incarnation FROM deletions", {},
                         [&](const Database::Row& row) {
                           deletions[row.Bytes(0)] = row.Number(1);
                           return absl::OkStatus();
                         }));
  return deletions;
}

absl::StatusOr<std::vector<v1::EngineSpec>> Ledger::ReadEngines() {
  std::vector<v1::EngineSpec> specs;
  RETURN_IF_ERROR(Select(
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
  if (spec == nullptr)
    return Change("DELETE FROM engines WHERE name = ?", {name});
  return Change("REPLACE INTO engines VALUES (?, ?)",
                {name, Database::Blob{spec->SerializeAsString()}});
}

absl::Status Ledger::WriteLaunch(const RunRecord& run, uint64_t epoch,
                                 bool complete) {
  return file_->Write([&](Database& database) -> absl::Status {
    // Until its first launch, nothing kept that from being forgotten.
    if (run.incarnation > 0) {
      RETURN_IF_ERROR(
          database.Run("INSERT OR IGNORE INTO deletions VALUES (?, ?)",
                       {run.name, run.incarnation}));
    }
    return database.Run("REPLACE INTO launches VALUES (?, ?, ?)",
                        {run.name, epoch, static_cast<uint64_t>(complete)});
  });
}

absl::Status Ledger::WriteCommit(const std::string& run, uint64_t epoch,
                                 const v1::Version* version,
                                 const Definition* definition) {
  const std::string defined =
      definition != nullptr ? ToProto(*definition).SerializeAsString() : "";
  return file_->Write([&](Database& database) -> absl::Status {
    if (definition != nullptr)
      RETURN_IF_ERROR(ReplaceDefinition(database, run, defined));
    if (version != nullptr) {
      RETURN_IF_ERROR(
          database.Run("INSERT INTO versions VALUES (?, ?, ?)",
                       {run, version->number(),
                        Database::Blob{version->SerializeAsString()}}));
    }
    if (version != nullptr && FirstKept(version->number()) > 1) {
      RETURN_IF_ERROR(database.Run(
          "DELETE FROM versions WHERE run = ?1 AND number < ?2 AND number NOT "
          "IN (SELECT number FROM pins WHERE run = ?1)",
          {run, FirstKept(version->number())}));
    }
    RETURN_IF_ERROR(database.Run(
        "DELETE FROM launches WHERE run = ? AND epoch < ?", {run, epoch}));
    return database.Run("REPLACE INTO runs VALUES (?, ?)", {run, epoch});
  });
}

absl::Status Ledger::WritePin(v1::Version version,
                              const Definition* definition) {
  version.clear_ledger_id();
  version.clear_weights_held();
  const std::string& run = version.run();
  const std::string defined =
      definition != nullptr ? ToProto(*definition).SerializeAsString() : "";
  return file_->Write([&](Database& database) -> absl::Status {
    // It may have left the history while it was leased.
    RETURN_IF_ERROR(database.Run(
        "INSERT OR IGNORE INTO versions VALUES (?, ?, ?)",
        {run, version.number(), Database::Blob{version.SerializeAsString()}}));
    return database.Run("REPLACE INTO pins VALUES (?, ?, nullif(?, x''))",
                        {run, version.number(), Database::Blob{defined}});
  });
}

absl::Status Ledger::ErasePin(const std::string& run, uint64_t number) {
  return Change("DELETE FROM pins WHERE run = ? AND number = ?", {run, number});
}

absl::StatusOr<std::vector<std::string>> Ledger::DeleteRun(
    const std::string& run, uint64_t next_incarnation) {
  // That of a name that is in use again gives the run its incarnation.
  const std::string old = fmt::format(
      "FROM deletions WHERE rowid <= (SELECT max(rowid) FROM deletions) - {} "
      "AND run NOT IN (SELECT run FROM launches UNION SELECT name FROM runs)",
      kDeletionsRemembered);
  std::vector<std::string> forgotten;
  RETURN_IF_ERROR(file_->Write([&](Database& database) -> absl::Status {
    RETURN_IF_ERROR(database.Run("DELETE FROM runs WHERE name = ?", {run}));
    for (const char* table : {"launches", "definitions", "versions", "pins"}) {
      RETURN_IF_ERROR(database.Run(
          fmt::format("DELETE FROM {} WHERE run = ?", table), {run}));
    }
    RETURN_IF_ERROR(database.Run("REPLACE INTO deletions VALUES (?, ?)",
                                 {run, next_incarnation}));
    RETURN_IF_ERROR(
        database.Run("SELECT run " + old, {}, [&](const Database::Row& row) {
          forgotten.push_back(row.Bytes(0));
          return absl::OkStatus();
        }));
    return database.Run("DELETE " + old);
  }));
  return forgotten;
}

}  // namespace unstick
