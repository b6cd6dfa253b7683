// `unstick host`: starts a sidecar for each GPU, and a coordinator unless they
// join one, and starts again any that ends.
#ifndef UNSTICK_BRIDGE_SERVER_HOST_H_
#define UNSTICK_BRIDGE_SERVER_HOST_H_

#include <memory>
#include <string>
#include <vector>

#include "bridge/server/server.h"

namespace unstick {

// Tells a child that all its settings are among its flags.
inline constexpr char kSupervisedFlag[] = "--supervised";

struct HostOptions {
  ServerOptions server;
  std::string devices = "all";  // Or a list with commas.
  // The flags that are passed on, as they were typed.
  std::vector<std::string> coordinator_flags;
  std::vector<std::string> sidecar_flags;
};

absl::StatusOr<std::unique_ptr<Service>> StartHost(const HostOptions& options);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SERVER_HOST_H_
