#include "bridge/coordinator/launch.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace unstick {

using State = Seat::State;

bool Launch::HasConnectedRanks() const {
  return std::any_of(seats_.begin(), seats_.end(), [](const auto& entry) {
    return entry.second->state != State::kGone;
  });
}

bool Launch::HasAllConnected() const {
  return seats_.size() == world_size_ &&
         std::none_of(seats_.begin(), seats_.end(), [](const auto& entry) {
           return entry.second->state == State::kGone;
         });
}

bool Launch::AllAre(State state) const {
  // From the back, since ranks tend to come in order.
  return seats_.size() == world_size_ &&
         std::all_of(seats_.rbegin(), seats_.rend(), [&](const auto& entry) {
           return entry.second->state == state;
         });
}

void Launch::Add(std::shared_ptr<Seat> seat) {
  const uint32_t rank = seat->rank;
  seats_[rank] = std::move(seat);
}

void Launch::TurnAwayLatecomers() {
  if (!under_way_) return;
  uint64_t newest = 0;
  for (const auto& [rank, seat] : seats_) {
    newest = std::max(newest, seat->arrival.step);
  }
  for (const auto& [rank, seat] : seats_) {
    if (seat->arrival.step == newest) continue;
    seat->state = State::kIdle;
    seat->draft =
        TimedOut("rank {} came too late for step {}: others are at step {}",
                 rank, seat->arrival.step, newest);
  }
}

Placed Launch::OnSidecars(Plan plan) const {
  Placed placed;
  placed.plan = std::make_shared<const Plan>(std::move(plan));
  std::map<std::string, size_t> position;
  std::vector<const Layout*> layouts;
  for (const auto& [rank, seat] : seats_) {
    const auto [entry, added] =
        position.emplace(seat->sidecar.id(), position.size());
    if (added) placed.holders.push_back(seat->sidecar);
    placed.holder_of_rank.push_back(entry->second);
    layouts.push_back(seat->arrival.layout.get());
  }
  placed.placement =
      PlaceOnHolders(*placed.plan, layouts, placed.holder_of_rank);
  return placed;
}

absl::StatusOr<std::shared_ptr<const Placed>> Launch::PlanStep(
    std::shared_ptr<const Definition> run) {
  const Seat& first = *seats_.begin()->second;
  std::vector<std::shared_ptr<const Layout>> layouts;
  std::vector<Declaration> declarations;
  for (const auto& [rank, seat] : seats_) {
    if (world_size_ == 1) RETURN_IF_ERROR(seat->arrival.error);
    RETURN_IF_ERROR(
        WithContext(fmt::format("rank {}", rank), seat->arrival.error));
    if (seat->arrival.step != first.arrival.step) {
      return Invalid(
          "ranks disagree on the step: rank 0 has {}, rank {} has {}",
          first.arrival.step, rank, seat->arrival.step);
    }
    if (seat->settings.afresh && !has_committed_) run = nullptr;
    layouts.push_back(seat->arrival.layout);
    declarations.push_back({&seat->settings, seat->arrival.layout.get()});
  }
  // A rank that has moved to another sidecar has registered its layout anew.
  if (layouts != planned_layouts_ ||
      (run != planned_against_ && run != placed_->plan->definition)) {
    ASSIGN_OR_RETURN(Plan plan, MakePlan(declarations, run));
    planned_against_ = std::move(run);
    placed_ = std::make_shared<const Placed>(OnSidecars(std::move(plan)));
    planned_layouts_ = std::move(layouts);
  }
  return placed_;
}

void Launch::RefuseArrivals(const absl::Status& reason) {
  for (const auto& [rank, seat] : seats_) {
    if (seat->state != State::kArrived) continue;
    seat->state = State::kIdle;
    seat->draft = reason;
  }
}

void Launch::GiveUpOnArrivals(const absl::Status& reason) {
  under_way_ = true;
  RefuseArrivals(reason);
}

void Launch::Open(const Draft& draft) {
  draft_ = draft;
  under_way_ = true;
  for (const auto& [rank, seat] : seats_) {
    seat->state = State::kSending;
    seat->draft = draft;
  }
}

void Launch::Close(const absl::StatusOr<v1::Version>& verdict) {
  draft_.reset();
  has_committed_ |= verdict.ok();
  for (const auto& [rank, seat] : seats_) {
    seat->verdict = verdict;
    if (seat->state != State::kGone) seat->state = State::kIdle;
  }
}

std::vector<uint32_t> Launch::Awaited() const {
  const State wanted = draft_ ? State::kReported : State::kArrived;
  std::vector<uint32_t> ranks;
  for (uint32_t rank = 0; rank < world_size_; ++rank) {
    const auto seat = seats_.find(rank);
    if (seat == seats_.end() || seat->second->state != wanted) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

std::string Launch::DescribeAwaited() const {
  const bool spread =
      std::any_of(seats_.begin(), seats_.end(), [&](const auto& entry) {
        return entry.second->sidecar.id() !=
               seats_.begin()->second->sidecar.id();
      });
  std::vector<std::string> names;
  for (uint32_t rank : Awaited()) {
    const auto seat = seats_.find(rank);
    std::string note;
    if (seat == seats_.end()) {
      note = " (never joined)";
    } else if (seat->second->state == State::kGone) {
      note = " (disconnected)";
    }
    if (seat != seats_.end() && spread) {
      note = fmt::format(" on sidecar {}{}",
                         Quoted(seat->second->sidecar.name()), note);
    }
    names.push_back(fmt::format("rank {}{}", rank, note));
  }
  return JoinSome(names);
}

v1::LaunchStatus Launch::Describe() const {
  v1::LaunchStatus status;
  status.set_epoch(epoch_);
  status.set_world_size(world_size_);
  for (const auto& [rank, seat] : seats_) {
    if (seat->state == State::kGone) continue;
    status.add_connected(rank);
    if (seat->state != State::kIdle) status.set_step(seat->arrival.step);
  }
  if (status.has_step()) {
    for (uint32_t rank : Awaited()) status.add_waiting_for(rank);
  }
  return status;
}

}  // namespace unstick
