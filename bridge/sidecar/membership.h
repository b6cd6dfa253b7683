// Keeps a sidecar a member: it joins, sends heartbeats, passes on the
// coordinator's orders, and joins again when it is dropped. Thread-safe.
#ifndef UNSTICK_BRIDGE_SIDECAR_MEMBERSHIP_H_
#define UNSTICK_BRIDGE_SIDECAR_MEMBERSHIP_H_

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "base/mutex.h"
#include "bridge/coordinator/channel.h"
#include "bridge/relay/relay.h"
#include "bridge/sidecar/weight_store.h"

namespace unstick {

class DiskStore;

class Membership {
 public:
  using Figures = std::function<v1::MemberStatus()>;

  // `disk_store` is null if weights live in memory alone.
  Membership(CoordinatorChannel& channel, WeightStore& store, Relay& relay,
             DiskStore* disk_store)
      : channel_(channel),
        store_(store),
        relay_(relay),
        disk_store_(disk_store) {}

  // `hello` lacks only the member's figures and its IP address.
  void Start(v1::Hello hello, Figures figures);
  // Unless it is `in_order`, the coordinator raises an alarm.
  void Stop(bool in_order) {
    in_order_ = in_order;
    thread_ = {};
  }

  // OK while it is a member, and kUnavailable while it tries to be one. Any
  // other error is the coordinator's refusal.
  absl::Status State() const;
  // The latest. Empty before the first.
  v1::Welcome welcome() const;

  // Repeats `attempt` for a moment while it finds the coordinator away.
  absl::Status Engage(
      const std::function<absl::Status(MemberConnection&)>& attempt,
      const Cancelled& cancelled);
  // Dropped unless it is a member.
  void Tell(v1::ConnectMemberRequest request);

 private:
  void Run(const std::stop_token& stop);
  absl::Status Serve(const std::shared_ptr<MemberConnection>& connection,
                     const std::stop_token& stop);
  // Those that are about the weights here. Any other is the relay's.
  void Obey(const v1::ConnectMemberResponse& order, const unstick::Tell& tell);
  absl::StatusOr<v1::Welcome> Greet(MemberConnection& connection,
                                    const std::stop_token& stop);

  CoordinatorChannel& channel_;
  WeightStore& store_;
  Relay& relay_;
  DiskStore* const disk_store_;
  v1::Hello hello_;
  Figures figures_;
  std::atomic<bool> in_order_ = false;

  mutable Mutex mutex_;
  absl::Status state_ ABSL_GUARDED_BY(mutex_) =
      Unavailable("this sidecar has not joined yet");
  v1::Welcome welcome_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<MemberConnection> connection_
      ABSL_GUARDED_BY(mutex_);  // Null unless it is a member.
  std::jthread thread_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_MEMBERSHIP_H_
