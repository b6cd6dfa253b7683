// One run: which launch may publish, and the commit of its versions.
// The coordinator's lock guards it, but is let go while it writes the ledger.
// Whoever would change its launches or its record must first wait until it is
// not writing. run_states.h lists its transitions and those of its ranks.
//
// A launch shuts out the older ones only by committing, so one with bad input
// changes nothing. Until then it merely has the first turn.
#ifndef UNSTICK_BRIDGE_COORDINATOR_RUN_H_
#define UNSTICK_BRIDGE_COORDINATOR_RUN_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "base/wait.h"
#include "bridge/coordinator/launch.h"
#include "bridge/coordinator/ledger.h"
#include "bridge/coordinator/usage.h"

namespace unstick {

class Statistics;

struct Joiner {
  std::string run;
  uint32_t rank = 0;
  uint32_t world_size = 1;
  std::string launch = {};
  uint64_t resumed_epoch = 0;  // Of this ledger, or 0.
  Settings settings = {};
  v1::Holder sidecar = {};
};

struct Place {
  std::shared_ptr<Launch> launch;
  std::shared_ptr<RankConnection> connection;
};

class RunState {
 public:
  using Work = std::function<absl::Status()>;
  // Does the work without the coordinator's lock, and then wakes all waits.
  using Unlocked = std::function<absl::Status(const Work&)>;

  RunState(RunRecord record, Ledger& ledger, Cluster& cluster,
           Statistics& statistics, Unlocked unlocked);

  Holdings& holdings() { return holdings_; }
  const Holdings& holdings() const { return holdings_; }
  Restorer& restorer() { return restorer_; }
  const Restorer& restorer() const { return restorer_; }
  Usage& usage() { return usage_; }
  const Usage& usage() const { return usage_; }
  const RunRecord& record() const { return record_; }
  bool HasPublishers() const { return !launches_.empty(); }
  // That are connected, also if they are shut out.
  uint32_t ranks() const { return ranks_; }
  bool is_writing() const {
    return state_ == RunRules::kWritingBetweenSteps ||
           state_ == RunRules::kWritingInStep;
  }
  // The highest epoch that it has given out, or else its incarnation.
  uint64_t NewestEpoch() const;
  v1::RunStatus Describe() const;

  absl::StatusOr<Place> Join(Joiner joiner);
  void Leave(const Place& place);

  // The answers appear in the connections, at once or when the other ranks
  // call.
  void Arrive(const Place& place, Arrival arrival);
  void TakeReport(const Place& place, Report report);

  // Refuses the step that this rank is waiting in, naming who is missing.
  void TimeOut(const Place& place, double seconds);

  absl::Status RecordPin(const v1::Version& version,
                         std::shared_ptr<const Definition> definition);
  absl::Status ErasePin(uint64_t version);
  // No draft may be open. The current version then has those bits.
  absl::Status RollBack(uint64_t number);

 private:
  absl::Status Write(const Work& work);
  void Advance(v1::Version version);
  absl::StatusOr<std::shared_ptr<Launch>> ReturnTo(const Joiner& joiner);
  absl::StatusOr<std::shared_ptr<Launch>> Enrol(const Joiner& joiner);
  absl::Status ShutOutError() const;
  void OpenNextDraft();
  absl::Status OpenDraft(Launch& launch, uint64_t step);
  void ShutOutOlderLaunches();
  absl::StatusOr<v1::Version> Commit(const Launch& launch);
  void RefuseDraft(Launch& launch, const absl::Status& reason);
  absl::Status NoteRefusal(uint64_t step, const absl::Status& reason);

  RunRecord record_;
  Ledger& ledger_;
  Statistics& statistics_;
  const Unlocked unlocked_;
  Holdings holdings_;
  Restorer restorer_;
  Usage usage_;
  StateMachine<RunRules> state_;
  uint32_t ranks_ = 0;
  std::map<uint64_t, std::shared_ptr<Launch>> launches_;  // By epoch.

  Clock::time_point draft_opened_;
  std::string last_refusal_;
  uint64_t refusals_ = 0;  // Since the last commit.
  std::string disagreement_;
  v1::Takeover takeover_;
  std::weak_ptr<const Launch> displaced_;  // Its ranks' sessions own it.
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_RUN_H_
