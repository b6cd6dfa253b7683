// The channel to a coordinator in another process.
#ifndef UNSTICK_BRIDGE_SERVER_REMOTE_CHANNEL_H_
#define UNSTICK_BRIDGE_SERVER_REMOTE_CHANNEL_H_

#include <memory>

#include "base/credentials.h"
#include "bridge/coordinator/channel.h"

namespace unstick {

std::unique_ptr<CoordinatorChannel> MakeRemoteChannel(const Address& address,
                                                      Passport passport);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SERVER_REMOTE_CHANNEL_H_
