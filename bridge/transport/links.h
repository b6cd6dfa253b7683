// A sidecar's links: one for each generation that it is in. Thread-safe.
#ifndef UNSTICK_BRIDGE_TRANSPORT_LINKS_H_
#define UNSTICK_BRIDGE_TRANSPORT_LINKS_H_

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "bridge/transport/link.h"

namespace unstick {

// Sends a message to the coordinator, and does not wait.
using Tell = std::function<void(v1::ConnectMemberRequest)>;

class Links {
 public:
  Links(const Device& device, Staging& staging, std::string nccl);

  // "Gloo", "NCCL 2.28.9", or why there can be no link.
  absl::StatusOr<std::string> Library() const;

  // As MemberStatus.network.
  std::string Network();

  // One thread calls these three: at the start of a membership, for each of
  // the coordinator's orders, and at the end.
  void Resume(Tell tell, std::string ip, double peer_timeout);
  void Obey(const v1::ConnectMemberResponse& order);
  void Suspend();

  // Null if it has been closed.
  std::shared_ptr<Link> Find(uint64_t generation);
  // What has kept the links waiting for a while, or empty.
  std::string Delay();
  bool IsTidy();

 private:
  void Form(const v1::FormLink& form);

  const gpu::Card* const card_;
  Staging& staging_;
  v1::LinkCommand::Start start_;
  Tell tell_;

  Mutex mutex_;
  std::string network_ ABSL_GUARDED_BY(mutex_);
  std::string delay_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, std::shared_ptr<Link>> links_
      ABSL_GUARDED_BY(mutex_);  // By generation.
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_TRANSPORT_LINKS_H_
