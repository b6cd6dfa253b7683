// The coordinator's HTTP side: the status page and the metrics. It only reads.
#ifndef UNSTICK_BRIDGE_WEB_WEB_SERVER_H_
#define UNSTICK_BRIDGE_WEB_WEB_SERVER_H_

#include <functional>
#include <memory>

#include "bridge/access/gate.h"
#include "bridge/coordinator/channel.h"

namespace unstick::web {

// Why the server cannot serve. It does not wait.
using Health = std::function<absl::Status()>;

class WebServer {
 public:
  // It serves for as long as the result lives, which the arguments must
  // outlive.
  static absl::StatusOr<std::unique_ptr<WebServer>> Start(
      Address address, CoordinatorChannel& channel, Gate& gate, Health health);
  virtual ~WebServer() = default;

  // With the real port, if 0 was asked for.
  virtual const Address& address() const = 0;
};

}  // namespace unstick::web

#endif  // UNSTICK_BRIDGE_WEB_WEB_SERVER_H_
