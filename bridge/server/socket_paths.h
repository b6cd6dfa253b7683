// Claims the paths of a sidecar's Unix sockets, and removes them at its end.
#ifndef UNSTICK_BRIDGE_SERVER_SOCKET_PATHS_H_
#define UNSTICK_BRIDGE_SERVER_SOCKET_PATHS_H_

#include <string>
#include <vector>

#include "base/status.h"

namespace unstick {

class SocketPaths {
 public:
  SocketPaths() = default;
  SocketPaths(const SocketPaths&) = delete;
  SocketPaths& operator=(const SocketPaths&) = delete;
  ~SocketPaths();

  // Clears away a dead sidecar's socket. Left to itself, gRPC would also
  // replace a live one.
  absl::Status Claim(const std::string& path);

 private:
  std::vector<std::string> paths_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SERVER_SOCKET_PATHS_H_
