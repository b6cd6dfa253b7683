// One process of the bridge: a sidecar, a coordinator, or both, which is a
// complete installation.
#ifndef UNSTICK_BRIDGE_SERVER_SERVER_H_
#define UNSTICK_BRIDGE_SERVER_SERVER_H_

#include <memory>
#include <string>
#include <vector>

#include "base/status.h"
#include "bridge/server/options.h"

namespace unstick {

// Starts each line that a service prints once it is ready.
inline constexpr std::string_view kListeningOn = "listening on ";
// Starts one more line after those, if it serves HTTP.
inline constexpr std::string_view kStatusPageAt = "status page at ";

// What `main` keeps running until it is told to stop.
class Service {
 public:
  virtual ~Service() = default;

  // Whether it is ready yet. After an error the process should end.
  virtual absl::StatusOr<bool> Check() = 0;
  // Once it is ready. With the real port wherever 0 was asked for.
  virtual std::vector<std::string> addresses() const = 0;
  // Likewise. Empty if it serves no status page.
  virtual std::string page_url() const = 0;
};

// The lines that it prints once it is ready.
std::string ReadyLines(const Service& service);

// Files and sockets get the permissions that the process's umask leaves.
absl::StatusOr<std::unique_ptr<Service>> StartServer(
    const ServerOptions& options);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SERVER_SERVER_H_
