// The member sidecars: who they are, whether they are still heard from, and the
// messages to and from them. Thread-safe, and no call waits.
#ifndef UNSTICK_BRIDGE_COORDINATOR_CLUSTER_H_
#define UNSTICK_BRIDGE_COORDINATOR_CLUSTER_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/mailbox.h"
#include "base/mutex.h"
#include "unstick/v1/cluster.pb.h"

namespace unstick {

using Orders = Mailbox<v1::ConnectMemberResponse>;

// What a member has said, or with `lost` its end. Its Hello comes first. With
// no member, it only says that the versions or the leases have changed.
struct MemberNews {
  std::string member = {};
  v1::ConnectMemberRequest request = {};
  absl::Status lost = {};
};

struct LinkState {
  uint64_t generation = 0;
  std::string last_failure = {};
  std::string awaited = {};  // What has kept the links waiting for a while.
};

class Cluster {
 public:
  // Ends one of a member's streams. It is called under the cluster's lock.
  using HangUp = std::function<void()>;
  // While it lives, the loss of its member hangs up.
  using Tether = std::shared_ptr<const v1::Holder>;

  // A member that keeps weights on disk.
  struct KeepingMember {
    v1::Holder holder;
    uint64_t admission = 0;  // New each time that it joins.
  };

  // What members have answered to one survey, each with its id.
  using Answers = Mailbox<std::pair<std::string, v1::Surveyed>>;

  // `deletions` has, by name, the incarnation that follows a deleted run.
  Cluster(std::string ledger_id, double peer_timeout,
          std::map<std::string, uint64_t> deletions);

  const std::string& ledger_id() const { return ledger_id_; }

  // For drafts and revisions. They grow, and no other term has them.
  uint64_t NextNumber() { return ++number_; }

  // Puts the Welcome in `orders`, which stands for this membership in the next
  // two calls. One in this process is never dropped for its silence.
  absl::Status Admit(const v1::Hello& hello, bool in_process,
                     const std::shared_ptr<Orders>& orders);
  void Take(const std::string& id, const Orders& orders,
            v1::ConnectMemberRequest request);
  void Leave(const std::string& id, const Orders& orders);

  // kUnavailable unless it is a member now.
  absl::StatusOr<Tether> Tie(const std::string& id, HangUp hang_up);

  bool IsMember(const std::string& id);
  std::map<std::string, KeepingMember> KeepingMembers();  // By id.
  // Grows whenever a member joins or is lost.
  uint64_t changes() const { return changes_; }
  // Only a member gets it.
  void Post(const std::string& id, v1::ConnectMemberResponse order);

  // The answers to the surveys with this id arrive while the result lives.
  std::shared_ptr<Answers> Expect(uint64_t survey);

  // That of the run that has this name now, or else of the next one.
  uint64_t IncarnationOf(const std::string& run);
  // Tells all members, and those that join until it is forgotten.
  void NoteDeletion(const std::string& run, uint64_t next_incarnation,
                    const std::vector<std::string>& forgotten);

  Mailbox<MemberNews>& news() { return news_; }
  void Show(LinkState links);
  // For GetStatusResponse.messages.
  void CountMessages(uint64_t count) { messages_ += count; }

  // Enforces the deadlines. Call it many times a second.
  void Tick();

  void Describe(v1::GetStatusResponse& status);
  // Why the coordinator's own process cannot serve, or nothing.
  void NoteOwnProblem(std::string problem);
  v1::FindSidecarResponse Find(const v1::FindSidecarRequest& request);

 private:
  struct Member {
    v1::Hello hello;  // With the member's latest figures.
    bool in_process = false;
    std::shared_ptr<Orders> orders;  // Null once it is lost.
    Clock::time_point heard;
    uint64_t admission = 0;
  };

  Member* Live(const std::string& id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckFits(const v1::Hello& hello) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::string TakeName(const std::string& wanted)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Drop(const std::string& id, const std::string& why)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Hear(Member& member) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // It stands still while this process does, so a pause costs no members.
  Clock::time_point Now() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return Clock::now() - paused_;
  }

  const std::string ledger_id_;
  const double peer_timeout_;
  std::atomic<uint64_t> number_;
  std::atomic<uint64_t> changes_ = 0;
  std::atomic<uint64_t> messages_ = 0;
  Mailbox<MemberNews> news_;

  Mutex mutex_;
  std::map<std::string, Member> members_ ABSL_GUARDED_BY(mutex_);  // By id.
  std::list<std::pair<std::string, HangUp>> tethers_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, uint64_t> deletions_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, std::weak_ptr<Answers>> surveys_ ABSL_GUARDED_BY(mutex_);
  LinkState links_ ABSL_GUARDED_BY(mutex_);
  std::string own_problem_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point last_tick_ ABSL_GUARDED_BY(mutex_) = Clock::now();
  Clock::duration paused_ ABSL_GUARDED_BY(mutex_) = {};
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_CLUSTER_H_
