#include "bridge/engines/turns.h"

#include <vector>

namespace unstick {

Turns::Member::Member(Turns& turns, const std::string& group) : turns_(turns) {
  const MutexLock lock(turns_.mutex_);
  entry_ = turns_.entries_.insert(turns_.entries_.end(), {group});
}

Turns::Member::~Member() {
  const MutexLock lock(turns_.mutex_);
  turns_.entries_.erase(entry_);
}

void Turns::Member::Note(bool answers, uint64_t held) {
  const MutexLock lock(turns_.mutex_);
  if (entry_->replica.answers) entry_->answered = Clock::now();
  entry_->replica.answers = answers;
  entry_->replica.held = held;
  turns_.mutex_.NotifyAll();
}

bool Turns::Member::Take(double patience, Clock::time_point deadline,
                         const Cancelled& cancelled) {
  const MutexLock lock(turns_.mutex_);
  if (entry_->group.empty()) return true;
  Replica& me = entry_->replica;
  me.wants_turn = true;
  const auto is_due = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(turns_.mutex_) {
    std::vector<Replica> others;
    for (const Entry& other : turns_.entries_) {
      if (&other == &*entry_ || other.group != entry_->group) continue;
      others.emplace_back(other.replica).seconds_down =
          SecondsSince(other.answered);
    }
    return MayTakeTurn(me, others, patience);
  };
  const bool taken = turns_.mutex_.Await(deadline, cancelled, is_due);
  me.wants_turn = false;
  // One that answers nobody takes nothing away, and must not hold others up.
  me.has_turn = taken && me.answers;
  return taken;
}

void Turns::Member::Finish() {
  const MutexLock lock(turns_.mutex_);
  entry_->replica.has_turn = false;
  turns_.mutex_.NotifyAll();
}

}  // namespace unstick
