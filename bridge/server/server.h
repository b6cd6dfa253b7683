// A complete installation in one process: a sidecar with the coordinator
// inside.
#ifndef UNSTICK_BRIDGE_SERVER_SERVER_H_
#define UNSTICK_BRIDGE_SERVER_SERVER_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/status.h"

namespace unstick {

struct ServerOptions {
  // Empty: the default Unix socket, and the default port on loopback.
  std::vector<std::string> listen = {};
  std::string state_dir = {};  // Empty: under the user's state directory.
  std::string device = "auto";
  bool insecure = false;       // Allows listening beyond loopback.
  uint64_t memory_budget = 0;  // 0: 80% of the device's capacity.
  uint64_t chunk_size = uint64_t{2} << 20;
  double lease_seconds = 60;
  int threads = 0;  // 0: the default.
};

// Serves from Start until it is destroyed. Files and sockets get the
// permissions that the process's umask leaves.
class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(
      const ServerOptions& options);
  ~Server();

  // With the real port wherever 0 was asked for.
  const std::vector<std::string>& addresses() const { return addresses_; }

 private:
  struct Parts;
  Server();

  std::unique_ptr<Parts> parts_;
  std::vector<std::string> addresses_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SERVER_SERVER_H_
