#include "bridge/coordinator/launch.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace unstick {

using State = RankConnection::State;

bool Launch::HasConnectedRanks() const {
  return std::any_of(
      connections_.begin(), connections_.end(),
      [](const auto& entry) { return entry.second->state != State::kGone; });
}

bool Launch::HasAllConnected() const {
  return connections_.size() == world_size_ &&
         std::none_of(connections_.begin(), connections_.end(),
                      [](const auto& entry) {
                        return entry.second->state == State::kGone;
                      });
}

bool Launch::AllAre(State state) const {
  // From the back, since ranks tend to come in order.
  return connections_.size() == world_size_ &&
         std::all_of(
             connections_.rbegin(), connections_.rend(),
             [&](const auto& entry) { return entry.second->state == state; });
}

void Launch::Add(std::shared_ptr<RankConnection> connection) {
  const uint32_t rank = connection->rank;
  connections_[rank] = std::move(connection);
}

void Launch::TurnAwayLatecomers() {
  if (!under_way_) return;
  uint64_t newest = 0;
  for (const auto& [rank, connection] : connections_) {
    newest = std::max(newest, connection->arrival.step);
  }
  for (const auto& [rank, connection] : connections_) {
    if (connection->arrival.step == newest) continue;
    connection->state.Apply(RankRules::kTurnAway);
    connection->draft =
        TimedOut("rank {} came too late for step {}: others are at step {}",
                 rank, connection->arrival.step, newest);
  }
}

Placed Launch::OnSidecars(ShardPlan plan) const {
  Placed placed;
  placed.plan = std::make_shared<const ShardPlan>(std::move(plan));
  std::map<std::string, size_t> position;
  std::vector<const Layout*> layouts;
  for (const auto& [rank, connection] : connections_) {
    const auto [entry, added] =
        position.emplace(connection->sidecar.id(), position.size());
    if (added) placed.holders.push_back(connection->sidecar);
    placed.holder_of_rank.push_back(entry->second);
    layouts.push_back(connection->arrival.layout.get());
  }
  placed.placement =
      PlaceOnHolders(*placed.plan, layouts, placed.holder_of_rank);
  return placed;
}

absl::StatusOr<std::shared_ptr<const Placed>> Launch::PlanStep(
    std::shared_ptr<const Definition> run) {
  const RankConnection& first = *connections_.begin()->second;
  std::vector<std::shared_ptr<const Layout>> layouts;
  std::vector<Declaration> declarations;
  for (const auto& [rank, connection] : connections_) {
    if (world_size_ == 1) RETURN_IF_ERROR(connection->arrival.error);
    RETURN_IF_ERROR(
        WithContext(fmt::format("rank {}", rank), connection->arrival.error));
    if (connection->arrival.step != first.arrival.step) {
      return Invalid(
          "ranks disagree on the step: rank 0 has {}, rank {} has {}",
          first.arrival.step, rank, connection->arrival.step);
    }
    if (connection->settings.afresh && !has_committed_) run = nullptr;
    layouts.push_back(connection->arrival.layout);
    declarations.push_back(
        {&connection->settings, connection->arrival.layout.get()});
  }
  // A rank that has moved to another sidecar has registered its layout anew.
  if (layouts != planned_layouts_ ||
      (run != planned_against_ && run != placed_->plan->definition)) {
    ASSIGN_OR_RETURN(ShardPlan plan, PlanShards(declarations, run));
    planned_against_ = std::move(run);
    placed_ = std::make_shared<const Placed>(OnSidecars(std::move(plan)));
    planned_layouts_ = std::move(layouts);
  }
  return placed_;
}

void Launch::RefuseArrivals(const absl::Status& reason) {
  for (const auto& [rank, connection] : connections_) {
    if (connection->state.Accept(RankRules::kTurnAway))
      connection->draft = reason;
  }
}

void Launch::GiveUpOnArrivals(const absl::Status& reason) {
  under_way_ = true;
  RefuseArrivals(reason);
}

void Launch::Open(const Draft& draft) {
  draft_ = draft;
  under_way_ = true;
  for (const auto& [rank, connection] : connections_) {
    connection->state.Apply(RankRules::kOpen);
    connection->draft = draft;
  }
}

void Launch::Close(const absl::StatusOr<v1::Version>& verdict) {
  draft_.reset();
  has_committed_ |= verdict.ok();
  for (const auto& [rank, connection] : connections_) {
    connection->verdict = verdict;
    connection->state.Apply(RankRules::kClose);
  }
}

std::vector<uint32_t> Launch::Awaited() const {
  const State wanted = draft_ ? State::kReported : State::kArrived;
  std::vector<uint32_t> ranks;
  for (uint32_t rank = 0; rank < world_size_; ++rank) {
    const auto connection = connections_.find(rank);
    if (connection == connections_.end() ||
        connection->second->state != wanted) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

std::string Launch::DescribeAwaited() const {
  const bool spread = std::any_of(
      connections_.begin(), connections_.end(), [&](const auto& entry) {
        return entry.second->sidecar.id() !=
               connections_.begin()->second->sidecar.id();
      });
  std::vector<std::string> names;
  for (uint32_t rank : Awaited()) {
    const auto connection = connections_.find(rank);
    std::string note;
    if (connection == connections_.end()) {
      note = " (never joined)";
    } else if (connection->second->state == State::kGone) {
      note = " (disconnected)";
    }
    if (connection != connections_.end() && spread) {
      note = fmt::format(" on sidecar {}{}",
                         Quoted(connection->second->sidecar.name()), note);
    }
    names.push_back(fmt::format("rank {}{}", rank, note));
  }
  return JoinSome(names);
}

v1::LaunchStatus Launch::Describe() const {
  v1::LaunchStatus status;
  status.set_epoch(epoch_);
  status.set_world_size(world_size_);
  for (const auto& [rank, connection] : connections_) {
    if (connection->state == State::kGone) continue;
    status.add_connected(rank);
    if (connection->state != State::kIdle)
      status.set_step(connection->arrival.step);
  }
  if (status.has_step()) {
    for (uint32_t rank : Awaited()) status.add_waiting_for(rank);
  }
  return status;
}

}  // namespace unstick
