// What to say of a version for which Coordinator::IsOwn is false.
#ifndef UNSTICK_BRIDGE_COORDINATOR_IDENTITY_H_
#define UNSTICK_BRIDGE_COORDINATOR_IDENTITY_H_

#include <cstdint>
#include <string>

namespace unstick {

std::string NotOwnVersion(const std::string& run, uint64_t number);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_IDENTITY_H_
