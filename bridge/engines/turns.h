// Lets the engines of a group update one at a time. Thread-safe.
#ifndef UNSTICK_BRIDGE_ENGINES_TURNS_H_
#define UNSTICK_BRIDGE_ENGINES_TURNS_H_

#include <list>
#include <string>

#include "base/mutex.h"
#include "bridge/engines/policy.h"

namespace unstick {

class Turns {
 private:
  struct Entry {
    std::string group;
    Replica replica = {};
    Clock::time_point answered = Clock::now();
  };

 public:
  // An engine's place in a group. With no group, it never waits.
  class Member {
   public:
    Member(Turns& turns, const std::string& group);
    Member(const Member&) = delete;
    Member& operator=(const Member&) = delete;
    ~Member();

    void Note(bool answers, uint64_t held);
    // Whether its turn came before the deadline. If so, Finish must follow.
    bool Take(double patience, Clock::time_point deadline,
              const Cancelled& cancelled);
    void Finish();

   private:
    Turns& turns_;
    std::list<Entry>::iterator entry_ ABSL_GUARDED_BY(turns_.mutex_);
  };

 private:
  Mutex mutex_;
  std::list<Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_TURNS_H_
