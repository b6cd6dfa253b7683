// Keeping versions, and going back to one.
#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "bridge/coordinator/coordinator.h"
#include "bridge/coordinator/identity.h"
#include "model/names.h"

namespace unstick {

absl::StatusOr<std::string> Coordinator::CheckNamed(
    const v1::VersionName& name) {
  ASSIGN_OR_RETURN(std::string run, RunName(name.run()));
  if (name.number() == 0) return Invalid("versions count from 1");
  ASSIGN_OR_RETURN(const RunRecord record, GetRun(run));
  if (name.number() > record.current.number()) {
    return NotFound("run {} has no version {}: it is at version {}",
                    Quoted(run), name.number(), record.current.number());
  }
  if (IsOwn(run, name.number(), name.identity())) return run;
  return NotFound("{}", NotOwnVersion(run, name.number()));
}

absl::StatusOr<Coordinator::Kept> Coordinator::Keep(
    const v1::VersionName& name, double timeout, const Cancelled& cancelled) {
  constexpr double kLongerThanAnyCall = 60 * 24 * 3600;
  RETURN_IF_ERROR(CheckSeconds("the timeout", timeout));
  ASSIGN_OR_RETURN(const std::string run, CheckNamed(name));
  // It waits for the disk, but not for a trainer to bring the weights back.
  absl::StatusOr<Leased> leased;
  Poll(After(timeout), [&] {
    leased = Lease(run, {name.number()}, 0, kLongerThanAnyCall, cancelled);
    return !absl::IsDeadlineExceeded(leased.status()) || cancelled();
  });
  RETURN_IF_ERROR(leased.status());
  std::shared_ptr<void> lease(this, [this, run, number = leased->lease](void*) {
    EndLease(run, number);
  });
  return Kept{run, *std::move(leased), std::move(lease)};
}

absl::StatusOr<v1::PinVersionResponse> Coordinator::Pin(
    const v1::VersionName& name, double timeout, const Cancelled& cancelled) {
  ASSIGN_OR_RETURN(const Kept kept, Keep(name, timeout, cancelled));
  const Leased& leased = kept.leased;
  const uint64_t number = name.number();
  Pinning pinning = {leased.draft};
  for (size_t i = 0; i < leased.usable.size(); ++i) {
    if (leased.usable[i]) pinning.holders.push_back(leased.placed->holders[i]);
  }

  const MutexLock lock(mutex_);
  mutex_.Await([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return pinning_.insert(kept.run).second;
  });
  const absl::Cleanup next = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    pinning_.erase(kept.run);
    mutex_.NotifyAll();
  };
  RunState& run = runs_.at(kept.run);
  run.holdings().Pin(leased.record, leased.draft);
  const DiskSurvey survey =
      mutex_.Unlocked([&] { return CheckDisk(kept.run, pinning); });
  const auto keeping = cluster_.KeepingMembers();
  AwaitTurn(kept.run);
  absl::Status outcome =
      survey.whole.contains(number) ? absl::OkStatus() : survey.room;
  if (outcome.ok())
    outcome = run.RecordPin(leased.record, leased.placed->plan->definition);
  if (!run.record().pins.contains(number)) run.holdings().Unpin(number);
  RETURN_IF_ERROR(
      WithContext(fmt::format("version {} cannot be pinned", number), outcome));

  v1::PinVersionResponse response;
  MarkHeld(*response.mutable_version() = leased.record);
  response.set_lasting(
      survey.whole.contains(number) ||
      std::ranges::all_of(pinning.holders, [&](const v1::Holder& holder) {
        return keeping.contains(holder.id());
      }));
  return response;
}

absl::StatusOr<v1::Version> Coordinator::Unpin(const v1::VersionName& name) {
  ASSIGN_OR_RETURN(const std::string named, CheckNamed(name));
  absl::StatusOr<v1::Version> read = ledger_.ReadVersion(named, name.number());
  const MutexLock lock(mutex_);
  RunState* run = nullptr;
  mutex_.Await([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    run = AwaitTurn(named);
    return run == nullptr || !pinning_.contains(named);
  });
  if (run == nullptr || !run->record().pins.contains(name.number())) {
    return NotFound("version {} of run {} is not pinned", name.number(),
                    Quoted(named));
  }
  ASSIGN_OR_RETURN(v1::Version version, std::move(read));
  RETURN_IF_ERROR(run->ErasePin(name.number()));
  v1::ConnectMemberResponse order;
  v1::Prune& prune = *order.mutable_prune();
  *prune.mutable_current() = run->holdings().LabelOf(run->record().current);
  for (const auto& [number, definition] : run->record().pins)
    prune.add_pinned(number);
  for (const auto& [id, member] : cluster_.KeepingMembers())
    cluster_.Post(id, order);
  MarkHeld(version);
  version.clear_on_disk();  // Its files may be going.
  return version;
}

absl::StatusOr<v1::RollBackResponse> Coordinator::RollBack(
    const v1::VersionName& name, double timeout, const Cancelled& cancelled) {
  const Clock::time_point start = Clock::now();
  ASSIGN_OR_RETURN(const Kept kept, Keep(name, timeout, cancelled));
  const MutexLock lock(mutex_);
  RunState& run = runs_.at(kept.run);
  // The sidecars compare a step with the version that was current at its start.
  if (!mutex_.Await(After(timeout - SecondsSince(start)), cancelled, [&] {
        return !run.is_writing() && run.holdings().retain().open() == 0;
      })) {
    return TimedOut("waited {} s for a step of run {} to end", timeout,
                    Quoted(kept.run));
  }
  RETURN_IF_ERROR(run.RollBack(name.number()));
  WakeRounds();
  v1::RollBackResponse response;
  MarkHeld(*response.mutable_version() = run.record().current);
  response.set_has_publishers(run.HasPublishers());
  return response;
}

}  // namespace unstick
