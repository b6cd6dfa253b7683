// Which version a load gets, and why none.
#include <algorithm>
#include <utility>

#include "base/text.h"
#include "bridge/coordinator/coordinator.h"

namespace unstick {

// A load that would not wait at all gives the disk this long. It is below the
// clients' grace.
constexpr double kDiskGraceSeconds = 2;

absl::Status Coordinator::Gone(const std::string& run, uint64_t version) const {
  const uint64_t current = CurrentNumber(run);
  const std::vector<std::string> lost = runs_.at(run).holdings().LostHolders();
  std::string why = fmt::format("the current version is {}", current);
  if (const std::string& gave_way = runs_.at(run).holdings().gave_way();
      version == current && !gave_way.empty()) {
    why = gave_way;
  } else if (version == current) {
    why = lost.empty()
              ? "the coordinator has restarted"
              : fmt::format("sidecar {} held some and is lost", JoinSome(lost));
    why += ", so publish that step again";
  }
  if (const Restoration* tried = runs_.at(run).restorer().Find(version)) {
    const std::string shortfall = tried->Shortfall();
    if (!shortfall.empty())
      why += "; they did not come from disk: " + shortfall;
  }
  return NotFound("the weights of version {} of run {} are gone: {}", version,
                  Quoted(run), why);
}

absl::Status Coordinator::StillOnDisk(const std::string& run,
                                      uint64_t version) const {
  const Restoration* restoration = runs_.at(run).restorer().Find(version);
  return TimedOut(
      "version {} of run {} waits for {} from disk: give it a longer timeout",
      version, Quoted(run),
      restoration == nullptr ? "another version to come"
                             : fmt::format("sidecar {} to read it",
                                           JoinSome(restoration->Awaited())));
}

absl::Status Coordinator::NotCommitted(const std::string& run,
                                       const Wanted& wanted,
                                       double timeout) const {
  const uint64_t current = CurrentNumber(run);
  const std::string state =
      current == 0
          ? MessageOf(NoVersions(run))
          : fmt::format("run {} is at version {}", Quoted(run), current);
  std::string what = "a version";
  if (wanted.version > 0) what = fmt::format("version {}", wanted.version);
  if (wanted.newer_than > 0)
    what += fmt::format(" above {}", wanted.newer_than);
  if (timeout == 0) return TimedOut("cannot load {}: {}", what, state);
  return TimedOut("waited {} s for the publishers to commit {}: {}", timeout,
                  what, state);
}

const HeldVersion* Coordinator::FindFor(const std::string& run,
                                        uint64_t version,
                                        const Readers& readers) const {
  if (const HeldVersion* held = FindHeld(run, version)) return held;
  if (!readers.copies_suffice || !runs_.contains(run)) return nullptr;
  for (const auto& [draft, held] : runs_.at(run).holdings().held()) {
    if (held.RecordOf(version) != nullptr &&
        rounds_.HaveWhole(run, readers.subscriptions, draft))
      return &held;
  }
  return nullptr;
}

absl::StatusOr<Coordinator::Leased> Coordinator::Lease(
    const std::string& run, const Wanted& wanted, double timeout,
    double lease_seconds, const Cancelled& cancelled) {
  const MutexLock lock(mutex_);
  const Readers& readers = wanted.readers;
  uint64_t number = 0;
  bool exists = false;
  bool on_its_way = false;
  // The current version's weights can come back, with a sidecar or a trainer
  // that reconnects, and a pinned one's with a sidecar. Any other is given up
  // once the disks at hand lack it. There is no answer while the restorer needs
  // the ledger's record.
  const auto look =
      [&](const Restorer::Record* record)
          ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) -> std::optional<bool> {
    const uint64_t current = CurrentNumber(run);
    if (current > 0) runs_.at(run).usage().Touch();
    number = wanted.version > 0 ? wanted.version : current;
    exists = number <= current && number > wanted.newer_than;
    if (exists && FindHeld(run, number) == nullptr &&
        FindFor(run, number, readers) != nullptr)
      return true;
    const Restorer::Search search =
        exists ? runs_.at(run).restorer().Seek(number, record)
               : Restorer::Search::kNotComing;
    if (search == Restorer::Search::kNeedsRecord) return std::nullopt;
    on_its_way = search == Restorer::Search::kOnItsWay;
    return exists && ((number < current && !on_its_way &&
                       !runs_.at(run).record().pins.contains(number)) ||
                      FindHeld(run, number) != nullptr);
  };
  const auto settled = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::optional<bool> answer = look(nullptr);
    while (!answer) {
      Restorer::Record record;
      const bool same =
          ReadUnlocked(run, [&] { record = ledger_.ReadVersion(run, number); });
      answer = look(same ? &record : nullptr);
    }
    return *answer;
  };
  const Clock::time_point grace = After(kDiskGraceSeconds);
  if (!mutex_.Await(After(timeout), cancelled, settled) &&
      timeout < kDiskGraceSeconds) {
    mutex_.Await(
        grace, [&] { return !on_its_way; }, settled);
  }
  if (!exists) return NotCommitted(run, wanted, timeout);

  if (wanted.version == 0 && !readers.subscriptions.empty()) {
    std::optional<uint64_t> in_step;
    mutex_.Await(
        wanted.step_by, cancelled, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
          if (CurrentNumber(run) == 0) return true;  // It has been deleted.
          in_step =
              rounds_.InStep(run, readers.subscriptions,
                             std::max(wanted.at_least, wanted.newer_than + 1));
          return in_step.has_value();
        });
    if (CurrentNumber(run) == 0) return NotCommitted(run, wanted, timeout);
    if (!in_step && Clock::now() < wanted.step_by)
      return absl::CancelledError("the wait for a round was broken off");
    number = in_step.value_or(0);
    if (FindFor(run, number, readers) == nullptr) number = CurrentNumber(run);
  }
  const HeldVersion* held = FindFor(run, number, readers);
  if (held == nullptr)
    return on_its_way ? StillOnDisk(run, number) : Gone(run, number);
  Holdings& holdings = runs_.at(run).holdings();
  const uint64_t lease = holdings.Lease(held->draft, After(lease_seconds));
  holdings.FindLease(lease)->readers = readers;
  WakeRounds();
  return Leased{lease,
                held->draft,
                *held->RecordOf(number),
                held->placed,
                holdings.Usable(*held),
                held->digests,
                held->definition_number,
                holdings.retain().incarnation()};
}

VersionLease* Coordinator::FindLease(const std::string& run, uint64_t lease) {
  Holdings* holdings = HoldingsOf(run);
  return holdings != nullptr ? holdings->FindLease(lease) : nullptr;
}

void Coordinator::RenewLease(const std::string& run, uint64_t lease,
                             double seconds) {
  const MutexLock lock(mutex_);
  if (VersionLease* found = FindLease(run, lease)) found->end = After(seconds);
}

void Coordinator::SetReaders(const std::string& run, uint64_t lease,
                             Readers readers) {
  const MutexLock lock(mutex_);
  VersionLease* found = FindLease(run, lease);
  if (found == nullptr || !found->failure.ok()) return;
  found->readers = std::move(readers);
  found->needs_holders = true;
  WakeRounds();
}

absl::Status Coordinator::AwaitCopies(const std::string& run,
                                      const Leased& leased, double timeout,
                                      const Cancelled& cancelled) {
  const MutexLock lock(mutex_);
  absl::Status failure;
  std::vector<std::string> awaited;
  const bool settled = mutex_.Await(
      After(timeout), cancelled, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
        const VersionLease* lease = FindLease(run, leased.lease);
        failure =
            lease != nullptr ? lease->failure : TimedOut("its lease ran out");
        if (failure.ok())
          awaited = rounds_.Awaiting(run, lease->readers.subscriptions,
                                     HoldingsOf(run)->held().at(leased.draft));
        return !failure.ok() || awaited.empty();
      });
  if (settled) return failure;
  return TimedOut("waited {} s for it to reach sidecar {}", timeout,
                  JoinSome(awaited));
}

std::set<uint64_t> Coordinator::VersionsAtHand(const std::string& run,
                                               const Readers& readers) {
  const MutexLock lock(mutex_);
  std::set<uint64_t> numbers;
  if (!runs_.contains(run)) return numbers;
  for (const auto& [draft, held] : runs_.at(run).holdings().held()) {
    if (FindFor(run, held.record.number(), readers) == &held &&
        rounds_.Awaiting(run, readers.subscriptions, held).empty()) {
      numbers.insert(held.record.number());
    }
  }
  return numbers;
}

void Coordinator::EndLease(const std::string& run, uint64_t lease) {
  const MutexLock lock(mutex_);
  if (Holdings* holdings = HoldingsOf(run)) holdings->EndLeases(lease);
  WakeRounds();
}

}  // namespace unstick
