// Carries out the coordinator's orders, each on a thread of its own. No
// subscriber has a part in that, so a slow one delays nobody. Thread-safe.
#ifndef UNSTICK_BRIDGE_RELAY_RELAY_H_
#define UNSTICK_BRIDGE_RELAY_RELAY_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "bridge/relay/order_task.h"

namespace unstick {

class Relay {
 public:
  Relay(const RelayParts& parts, Links& links) : parts_(parts), links_(links) {}
  ~Relay() { Suspend(absl::CancelledError()); }

  // One thread calls these three: at the start of a membership, for each of
  // the coordinator's orders, and at the end. They also reach the links and the
  // subscriptions.
  void Resume(const Tell& tell, std::string ip, double peer_timeout);
  void Obey(v1::ConnectMemberResponse order);
  void Suspend(const absl::Status& reason);

  // Of the orders that are under way.
  std::vector<v1::Progress> Progress();
  const ByteCounts& counts() const { return counts_; }

 private:
  struct Known;
  struct Running;

  void Begin(v1::Order order);
  void CarryOut(Running& running, const std::stop_token& stop,
                const Tell& tell);
  absl::StatusOr<std::shared_ptr<const Duties>> DutiesOf(
      const Running& running) const;
  absl::StatusOr<Duties> WorkOut(const v1::Order& order,
                                 v1::Duties message) const;
  void ForgetFinished();

  const RelayParts parts_;
  Links& links_;
  ByteCounts counts_;
  Tell tell_;
  // By run and number.
  std::map<std::string, std::map<uint64_t, std::shared_ptr<Known>>> schedules_;

  Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Running>> running_
      ABSL_GUARDED_BY(mutex_);  // By round.
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_RELAY_RELAY_H_
