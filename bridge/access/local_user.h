// Which user is at the other end of a connection over loopback.
#ifndef UNSTICK_BRIDGE_ACCESS_LOCAL_USER_H_
#define UNSTICK_BRIDGE_ACCESS_LOCAL_USER_H_

#include <sys/types.h>

#include <optional>

#include "base/address.h"

namespace unstick {

// Nothing if `client` has no open connection to `server`, or if the kernel does
// not tell.
std::optional<uid_t> UserBehind(const Address& client, const Address& server);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ACCESS_LOCAL_USER_H_
