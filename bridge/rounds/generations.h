// The communicators that rounds use. A generation is one link in each of its
// members, and a link carries one round at a time. It has no locks, clocks or
// I/O.
//
// The first has all members. Another forms beside it for a newcomer, or for a
// round whose members are busy for long or doubtful. On GPUs one forms as soon
// as members have joined, so that its memory is taken before engines start.
#ifndef UNSTICK_BRIDGE_ROUNDS_GENERATIONS_H_
#define UNSTICK_BRIDGE_ROUNDS_GENERATIONS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/wait.h"
#include "unstick/v1/cluster.pb.h"

namespace unstick {

using MemberIds = std::set<std::string>;
using PostOrder =
    std::function<void(const std::string& id, v1::ConnectMemberResponse)>;

class Generations {
 public:
  // A generation that has been closed for a failure.
  struct Break {
    uint64_t generation = 0;
    bool had_formed = false;
    MemberIds culprits;
    std::string reason;
  };

  // Where a member is.
  struct Site {
    bool on_gpu;
    std::string machine;  // Its host's name.
    std::string
        maps_within;  // The same for those that need no link to each other.
  };

  Generations(double timeout, PostOrder post)
      : timeout_(timeout), post_(std::move(post)) {}

  // `ip` is empty for a member on the coordinator's loopback.
  void Add(const std::string& id, std::string name, std::string ip,
           Site site = {});
  // Returns the generations that it was in, which are now closed.
  std::vector<uint64_t> Remove(const std::string& id);

  // One in which these members are now busy until each is released. 0 if they
  // must wait, as they have since `since`.
  uint64_t Take(const MemberIds& needed, Clock::time_point since,
                Clock::time_point now);
  void Release(uint64_t generation, const std::string& id,
               Clock::time_point now);
  // 0 for one that is not in it.
  uint32_t RankOf(uint64_t generation, const std::string& id) const;
  void Close(uint64_t number);

  std::optional<Break> TakeReport(const std::string& id,
                                  const v1::LinkReport& report,
                                  Clock::time_point now);
  std::optional<Break> Tick(Clock::time_point now);

  // The others have links, and it has none.
  bool IsNewcomer(const std::string& id) const;
  // It may be why a generation did not form.
  bool IsDoubtful(const std::string& id) const {
    return members_.at(id).doubtful;
  }
  // The last that has formed and is still open, or 0.
  uint64_t newest() const;
  // What one that has been forming for that long waits for, or empty.
  std::string Awaited(double seconds, Clock::time_point now) const;

 private:
  struct Member {
    std::string name;
    std::string ip;
    Site site;
    bool proven = false;  // It has been in a generation that formed.
    bool doubtful = false;
  };
  struct Generation {
    bool Has(const MemberIds& ids) const;

    std::map<std::string, uint32_t> ranks;
    bool spare = false;  // It has only the members of one round.
    std::map<uint32_t, v1::LinkReport::Endpoints> endpoints;
    MemberIds ready;
    MemberIds busy;
    Clock::time_point since;  // When it began to form, or was last in use.
  };

  bool HasRoom(const std::string& id) const;
  bool MakeRoomFor(const MemberIds& needed);
  void Form(const MemberIds& needed, bool spare, Clock::time_point now);
  void FormAhead(Clock::time_point now);
  void Introduce(uint64_t number, Generation& generation);
  Break Fail(uint64_t number, MemberIds culprits, std::string reason);
  MemberIds Late() const;
  bool IsNeeded(uint64_t number, Clock::time_point now) const;

  const double timeout_;
  const PostOrder post_;
  std::map<std::string, Member> members_;
  std::map<uint64_t, Generation> generations_;
  bool gpu_has_joined_ = false;  // Since the last tick.
  std::optional<Clock::time_point>
      last_join_;  // Until links are formed for it.
  uint64_t forming_ = 0;
  uint64_t last_number_ = 0;
};

// For each rank, those with which it connects at the start. NCCL has buffers
// for each peer on the same machine, and one set for all the others.
std::vector<std::set<uint32_t>> Greetings(
    std::span<const Generations::Site> ranks);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ROUNDS_GENERATIONS_H_
