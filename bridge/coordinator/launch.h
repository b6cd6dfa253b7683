// One launch of a run's publishers, and the two meetings of each step: all
// ranks arrive, then all report. It has no locks, clocks or I/O.
#ifndef UNSTICK_BRIDGE_COORDINATOR_LAUNCH_H_
#define UNSTICK_BRIDGE_COORDINATOR_LAUNCH_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "bridge/coordinator/holdings.h"
#include "bridge/coordinator/run_states.h"
#include "kernels/core/pass.h"

namespace unstick {

struct Arrival {
  uint64_t step = 0;
  // The same pointer for as long as the layout is the same.
  std::shared_ptr<const Layout> layout;
  absl::Status error = {};  // Why the rank cannot publish this step.
};

// A step at which all ranks have arrived, with shards that make a model.
struct Draft {
  uint64_t id = 0;
  uint64_t step = 0;
  std::shared_ptr<const Placed> placed;
  bool takes_over = false;  // Its commit would shut out a job that is alive.
};

struct Report {
  std::vector<Tally> tallies;  // One for each shard.
  bool compared = false;       // Whether `changed` was counted.
  double round_seconds = 0;
  absl::Status error = {};
  std::string sample = {};  // The fp32 bits of its sampled masters.
};

// One connection of one rank, with the answers that it waits for.
struct RankConnection {
  using State = RankRules::State;

  uint32_t rank = 0;
  Settings settings;
  v1::Holder sidecar;
  StateMachine<RankRules> state;
  Arrival arrival;
  Report report;
  absl::StatusOr<Draft> draft;          // Set on leaving kArrived.
  absl::StatusOr<v1::Version> verdict;  // Set on leaving the draft.
};

class Launch {
 public:
  // A launch that is `resumed` had all its ranks before, and takes no new ones.
  Launch(uint64_t epoch, std::string name, uint32_t world_size, bool resumed)
      : epoch_(epoch),
        name_(std::move(name)),
        world_size_(world_size),
        resumed_(resumed),
        under_way_(resumed) {}

  uint64_t epoch() const { return epoch_; }
  const std::string& name() const { return name_; }
  uint32_t world_size() const { return world_size_; }
  const std::map<uint32_t, std::shared_ptr<RankConnection>>& connections()
      const {
    return connections_;
  }

  bool HasRoomFor(uint32_t rank) const {
    return !resumed_ && !connections_.contains(rank);
  }
  bool HasConnectedRanks() const;
  bool HasAllConnected() const;
  bool AllAre(RankConnection::State state) const;

  // The rank's earlier connection, if any, must be gone.
  void Add(std::shared_ptr<RankConnection> connection);

  // Once all have arrived: sends back the ranks that are behind the others.
  // After a fault that only some ranks saw, they would otherwise stay apart.
  void TurnAwayLatecomers();

  // Once all have arrived: the step's plan, or why it cannot go ahead.
  absl::StatusOr<std::shared_ptr<const Placed>> PlanStep(
      std::shared_ptr<const Definition> run);

  // Each answers every rank that is waiting at that point.
  void RefuseArrivals(const absl::Status& reason);
  void GiveUpOnArrivals(const absl::Status& reason);
  void Open(const Draft& draft);
  void Close(const absl::StatusOr<v1::Version>& verdict);

  // Null between steps.
  const Draft* draft() const { return draft_ ? &*draft_ : nullptr; }

  // "rank 2, rank 3 (disconnected)"
  std::string DescribeAwaited() const;
  v1::LaunchStatus Describe() const;

 private:
  std::vector<uint32_t> Awaited() const;
  Placed OnSidecars(ShardPlan plan) const;

  uint64_t epoch_;
  std::string name_;
  uint32_t world_size_;
  bool resumed_;
  bool under_way_;  // Until then, different steps are a mistake, not a lag.
  std::map<uint32_t, std::shared_ptr<RankConnection>> connections_;
  bool has_committed_ = false;
  std::optional<Draft> draft_;

  // Kept while no layout changes, so that a step costs no planning.
  std::shared_ptr<const Placed> placed_;
  std::vector<std::shared_ptr<const Layout>> planned_layouts_;
  std::shared_ptr<const Definition> planned_against_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_LAUNCH_H_
