// Owns the ledger and decides what is committed. No weights pass through it.
// Thread-safe.
#ifndef UNSTICK_BRIDGE_COORDINATOR_COORDINATOR_H_
#define UNSTICK_BRIDGE_COORDINATOR_COORDINATOR_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "bridge/coordinator/disk_survey.h"
#include "bridge/coordinator/run.h"
#include "bridge/coordinator/subscribers.h"
#include "bridge/rounds/rounds.h"
#include "unstick/v1/weights.pb.h"

namespace unstick {

// Which version a subscriber wants.
struct Wanted {
  uint64_t version = 0;  // 0: the current one, if it is above `newer_than`.
  uint64_t newer_than = 0;
  Readers readers = {};
  // With version 0, any from this on will do if the readers have it or are
  // getting it. Until `step_by`, the lease waits for such a one: see
  // Rounds::InStep.
  uint64_t at_least = 0;
  Clock::time_point step_by = {};
};

class Coordinator {
 public:
  // A publishing rank's place, which it leaves on destruction. Begin and
  // Finish alternate, except that a failed Begin has no Finish.
  class Rank {
   public:
    Rank(Coordinator& coordinator, RunState& run, Place place)
        : coordinator_(coordinator),
          run_(run),
          epoch_(place.launch->epoch()),
          place_(std::move(place)) {}
    Rank(const Rank&) = delete;
    Rank& operator=(const Rank&) = delete;
    ~Rank();

    uint64_t epoch() const { return epoch_; }
    v1::Retain Retain() const;

    absl::StatusOr<Draft> Begin(Arrival arrival, double timeout,
                                const Cancelled& cancelled);
    absl::StatusOr<v1::Version> Finish(Report report, double timeout,
                                       const Cancelled& cancelled);

   private:
    absl::Status AwaitLeaving(RankConnection::State state, double timeout,
                              const Cancelled& cancelled)
        ABSL_EXCLUSIVE_LOCKS_REQUIRED(coordinator_.mutex_);

    Coordinator& coordinator_;
    RunState& run_ ABSL_GUARDED_BY(coordinator_.mutex_);
    const uint64_t epoch_;
    Place place_ ABSL_GUARDED_BY(coordinator_.mutex_);
  };

  // A version whose holders keep it until the lease ends.
  struct Leased {
    uint64_t lease;
    uint64_t draft;
    v1::Version record;
    std::shared_ptr<const Placed> placed;
    std::vector<bool> usable;  // For each holder.
    std::shared_ptr<const std::string> digests;
    uint64_t definition_number;
    uint64_t incarnation;
  };

  struct Options {
    double peer_timeout;
    double idle_after;
  };

  static absl::StatusOr<std::unique_ptr<Coordinator>> Create(
      Ledger ledger, Statistics& statistics, const Options& options);

  Cluster& cluster() { return cluster_; }
  const std::string& ledger_id() const { return ledger_.id(); }
  Ledger& ledger() { return ledger_; }
  Subscribers& subscribers() { return subscribers_; }
  Statistics& statistics() { return statistics_; }

  absl::StatusOr<std::unique_ptr<Rank>> Join(Joiner joiner);

  // Waits up to `timeout` for the wanted version's weights.
  absl::StatusOr<Leased> Lease(const std::string& run, const Wanted& wanted,
                               double timeout, double lease_seconds,
                               const Cancelled& cancelled);
  void RenewLease(const std::string& run, uint64_t lease, double seconds);
  // The leased version is then brought to these readers.
  void SetReaders(const std::string& run, uint64_t lease, Readers readers);
  // Until it has reached them all.
  absl::Status AwaitCopies(const std::string& run, const Leased& leased,
                           double timeout, const Cancelled& cancelled);
  // The versions that the readers could load with no wait for a round.
  std::set<uint64_t> VersionsAtHand(const std::string& run,
                                    const Readers& readers);
  void EndLease(const std::string& run, uint64_t lease);
  void NoteEviction(const std::string& member, const v1::Eviction& eviction);
  void TakeRestored(const std::string& member, const v1::Restored& answer);
  // Tells a member that has just joined what to keep.
  void Remind(const std::string& member);

  // Whether a version above `after` came before the deadline. The run counts as
  // in use meanwhile.
  bool AwaitCommit(const std::string& run, uint64_t after,
                   Clock::time_point deadline, const Cancelled& cancelled);
  // Has all waits ask at once whether they are cancelled.
  void Nudge();

  // 0 until the run has a version.
  uint64_t CurrentVersion(const std::string& run);
  // Whether `identity` fits this ledger's version of that number. An empty one
  // fits any number.
  bool IsOwn(const std::string& run, uint64_t number,
             const v1::VersionIdentity& identity);
  // What `load` asks of this ledger. Any version is newer than a foreign one.
  absl::StatusOr<Wanted> WantedBy(const std::string& run, const v1::Load& load);
  // Takes a foreign version out of the report, and out of what is held.
  void DropForeignClaim(const std::string& run, v1::SubscriberStatus& status);
  // As MeasureLag. Nothing if the run has no version.
  std::optional<v1::Lag> LagOf(const std::string& run, uint64_t from,
                               Clock::time_point since);

  // kNotFound until the run has a version.
  absl::StatusOr<RunRecord> GetRun(const std::string& run);
  absl::StatusOr<std::vector<v1::Version>> ListVersions(
      const std::string& run, std::optional<uint64_t> after, uint64_t limit);

  // Looks at the sidecars' files, for Version.on_disk from then on.
  DiskSurvey CheckDisk(const std::string& run, const Pinning& pinning = {});

  // As the calls of ControlService. They know nothing of engines.
  std::vector<v1::RunSummary> ListRuns();
  absl::StatusOr<v1::RunSummary> DeleteRun(const std::string& run);
  absl::StatusOr<v1::PinVersionResponse> Pin(const v1::VersionName& name,
                                             double timeout,
                                             const Cancelled& cancelled);
  absl::StatusOr<v1::Version> Unpin(const v1::VersionName& name);
  absl::StatusOr<v1::RollBackResponse> RollBack(const v1::VersionName& name,
                                                double timeout,
                                                const Cancelled& cancelled);

  // Empty `run` means all. Each of `engines` goes to its run.
  absl::StatusOr<std::vector<v1::RunStatus>> Describe(
      const std::string& run, const std::vector<v1::EngineStatus>& engines);

 private:
  // A lease that ends with this. The run cannot be deleted until then.
  struct Kept {
    std::string run;
    Leased leased;
    std::shared_ptr<void> lease;
  };

  // What a lag is measured against.
  struct LagBasis {
    v1::Version current;
    Clock::time_point since;
  };

  Coordinator(Ledger ledger, Deletions deletions, Statistics& statistics,
              const Options& options);

  void KeepTime(const std::stop_token& stop);
  void LeadRounds(const std::stop_token& stop);
  void WatchDisks(const std::stop_token& stop);
  // Returns the run's name.
  absl::StatusOr<std::string> CheckNamed(const v1::VersionName& name);
  absl::StatusOr<Kept> Keep(const v1::VersionName& name, double timeout,
                            const Cancelled& cancelled);
  std::optional<v1::Lag> Lag(const std::optional<LagBasis>& basis,
                             uint64_t from) ABSL_LOCKS_EXCLUDED(mutex_);

  RunState& AddRun(RunRecord record) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Lets go of the lock meanwhile, and then wakes all waits.
  absl::Status WriteUnlocked(const RunState::Work& work)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Lets go of the lock meanwhile. The run must have a version. Returns false
  // if it has been deleted since.
  bool ReadUnlocked(const std::string& run, const std::function<void()>& read)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Waits until the run is not writing the ledger. Null if there is no such
  // run.
  RunState* AwaitTurn(const std::string& run)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Holdings* HoldingsOf(const std::string& run)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  VersionLease* FindLease(const std::string& run, uint64_t lease)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void TendUsage() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  v1::RunSummary SummaryOf(const RunState& run,
                           const std::map<std::string, uint32_t>& subscribers)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t CurrentNumber(const std::string& run) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  const HeldVersion* FindHeld(const std::string& run, uint64_t version) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // The same, or else one of which the readers have copies.
  const HeldVersion* FindFor(const std::string& run, uint64_t version,
                             const Readers& readers) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status NotCommitted(const std::string& run, const Wanted& wanted,
                            double timeout) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WakeRounds() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status NoVersions(const std::string& run) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Gone(const std::string& run, uint64_t version) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status StillOnDisk(const std::string& run, uint64_t version) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void MarkHeld(v1::Version& version) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void NoteIfGone(const std::string& run) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Nothing if the run has no version.
  std::optional<LagBasis> BasisOfLag(const std::string& run,
                                     Clock::time_point since)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  Ledger ledger_;
  Statistics& statistics_;
  Cluster cluster_;
  const double idle_after_;
  std::map<std::string, RunState> runs_ ABSL_GUARDED_BY(mutex_);
  // They have been taken out of `runs_`.
  std::set<std::string> deleting_ ABSL_GUARDED_BY(mutex_);
  // Runs. Each has one pin made at a time.
  std::set<std::string> pinning_ ABSL_GUARDED_BY(mutex_);
  // When each run's current weights were last found to be gone.
  std::map<std::string, Clock::time_point> found_gone_ ABSL_GUARDED_BY(mutex_);
  Subscribers subscribers_;
  Rounds rounds_ ABSL_GUARDED_BY(mutex_);
  std::jthread timekeeper_;
  std::jthread round_leader_;
  std::jthread disk_watcher_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_COORDINATOR_H_
