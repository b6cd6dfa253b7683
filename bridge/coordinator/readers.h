// Which of the sidecars' copies a load reads.
#ifndef UNSTICK_BRIDGE_COORDINATOR_READERS_H_
#define UNSTICK_BRIDGE_COORDINATOR_READERS_H_

#include <cstdint>
#include <string>
#include <vector>

namespace unstick {

struct SubscriptionId {
  std::string member;
  uint64_t number = 0;  // 0 stands for the member's own shards.

  auto operator<=>(const SubscriptionId&) const = default;
};

struct Readers {
  std::vector<SubscriptionId> subscriptions = {};
  bool copies_suffice = false;  // It reads nothing else.

  bool operator==(const Readers&) const = default;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_READERS_H_
