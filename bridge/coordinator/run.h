// One run: which launch may publish, and the commit of its versions.
// The coordinator's lock guards it.
//
// A launch shuts out the older ones only by committing, so one with bad input
// changes nothing. Until then it merely has the first turn.
#ifndef UNSTICK_BRIDGE_COORDINATOR_RUN_H_
#define UNSTICK_BRIDGE_COORDINATOR_RUN_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "base/wait.h"
#include "bridge/coordinator/launch.h"
#include "bridge/coordinator/ledger.h"
#include "bridge/coordinator/restorer.h"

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
  std::shared_ptr<Seat> seat;
};

class RunState {
 public:
  RunState(RunRecord record, Ledger& ledger, Cluster& cluster,
           Statistics& statistics)
      : record_(std::move(record)),
        ledger_(ledger),
        statistics_(statistics),
        holdings_(record_.name, cluster),
        restorer_(record_, ledger, holdings_) {}

  Holdings& holdings() { return holdings_; }
  const Holdings& holdings() const { return holdings_; }
  Restorer& restorer() { return restorer_; }
  const Restorer& restorer() const { return restorer_; }
  const RunRecord& record() const { return record_; }
  bool HasPublishers() const { return !launches_.empty(); }
  v1::RunStatus Describe() const;

  absl::StatusOr<Place> Join(Joiner joiner);
  void Leave(const Place& place);

  // The answers appear in the seats, at once or when the other ranks call.
  void Arrive(const Place& place, Arrival arrival);
  void TakeReport(const Place& place, Report report);

  // Refuses the step that this rank is waiting in, naming who is missing.
  void TimeOut(const Place& place, double seconds);

 private:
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
  Holdings holdings_;
  Restorer restorer_;
  std::map<uint64_t, std::shared_ptr<Launch>> launches_;  // By epoch.

  Clock::time_point draft_opened_;
  std::string last_refusal_;
  std::string disagreement_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_RUN_H_
