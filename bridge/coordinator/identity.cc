// Tells this ledger's versions from others that have the same numbers.
#include "bridge/coordinator/identity.h"

#include <algorithm>

#include "base/text.h"
#include "bridge/coordinator/coordinator.h"

namespace unstick {

std::string NotOwnVersion(const std::string& run, uint64_t number) {
  return fmt::format(
      "that version {} is not run {}'s: it is of another run or server, or "
      "this one has started again without its state",
      number, Quoted(run));
}

bool Coordinator::IsOwn(const std::string& run, uint64_t number,
                        const v1::VersionIdentity& identity) {
  if (!identity.ledger_id().empty() && identity.ledger_id() != ledger_id()) {
    return false;
  }
  if (identity.digest().empty()) return true;
  // A ledger that was put back from a copy has its old id, and other versions.
  const MutexLock lock(mutex_);
  const uint64_t current = CurrentNumber(run);
  if (number == 0 || number > current) return false;
  if (number == current) {
    return runs_.at(run).record().current.digest() == identity.digest();
  }
  // Of one that has left the history, only the ledger can be compared.
  absl::StatusOr<v1::Version> record;
  if (!ReadUnlocked(run, [&] { record = ledger_.ReadVersion(run, number); }))
    return false;
  return record.ok() ? record->digest() == identity.digest()
                     : absl::IsNotFound(record.status());
}

absl::StatusOr<Wanted> Coordinator::WantedBy(const std::string& run,
                                             const v1::Load& load) {
  const uint64_t named = std::max(load.version(), load.newer_than());
  if (named == 0 || IsOwn(run, named, load.identity())) {
    return Wanted{load.version(), load.newer_than()};
  }
  if (load.version() == 0) return Wanted();
  return NotFound("{}", NotOwnVersion(run, named));
}

void Coordinator::DropForeignClaim(const std::string& run,
                                   v1::SubscriberStatus& status) {
  const v1::LoadReport& report = status.report();
  if (report.version() == 0 ||
      IsOwn(run, report.version(), report.identity())) {
    return;
  }
  status.mutable_report()->clear_version();
  status.mutable_report()->clear_step();
  ForgetHeld(status);
}

}  // namespace unstick
