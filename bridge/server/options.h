// The settings of `unstick serve`, `coordinator` and `host`.
#ifndef UNSTICK_BRIDGE_SERVER_OPTIONS_H_
#define UNSTICK_BRIDGE_SERVER_OPTIONS_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/address.h"
#include "bridge/access/options.h"
#include "bridge/stats/settings.h"
#include "unstick/v1/engines.pb.h"

namespace unstick {

// In place of a device, for a coordinator alone.
inline constexpr char kNoDevice[] = "none";

inline constexpr uint16_t kDefaultHttpPort = 7317;

struct ServerOptions {
  // Empty: a private Unix socket, and for a coordinator a port on loopback.
  std::vector<std::string> listen = {};
  // For the status page and the metrics: HOST:PORT or "off". Absent: a port on
  // loopback if `listen` is empty, and otherwise off.
  std::optional<std::string> http = {};
  AccessOptions access = {};

  // The coordinator to join. If empty, there is one in this process.
  std::string join = {};
  double join_timeout = 60;
  std::string state_dir = {};  // Empty: under the user's state directory.
  double peer_timeout = 10;
  double idle_after = 600;
  uint64_t history = 0;                      // Versions of each run. 0: all.
  std::vector<v1::EngineSpec> engines = {};  // From the config file.
  StatsSettings stats = {};

  std::string device = "auto";
  std::string name = {};  // Empty: the host's and the device's.
  // Names a member's socket on the CPU. Empty: its process's id.
  std::string place = {};
  bool hold_on_device = true;
  bool stores_slices = true;     // That it receives. Otherwise they are staged.
  bool maps_within_host = true;  // Otherwise links carry that too.
  std::string nccl = {};         // Empty: as Nccl::Load finds it.
  uint64_t memory_budget = 0;    // 0: 80% of where the versions are held.
  uint64_t chunk_size = 0;       // 0: the device's default, as for the next.
  uint64_t bucket_size = 0;
  double lease_seconds = 60;
  double device_timeout = 60;
  int threads = 0;               // 0: the default.
  std::string weights_dir = {};  // Empty: weights live in memory alone.
  uint64_t weights_kept = 2;
};

absl::Status CheckOptions(const ServerOptions& options);

// Those that were given, or else a coordinator's defaults.
absl::StatusOr<std::vector<Address>> AddressesOf(const ServerOptions& options);
// Nothing, if it serves no HTTP.
absl::StatusOr<std::optional<Address>> HttpAddressOf(
    const ServerOptions& options);
absl::StatusOr<std::filesystem::path> StateDirOf(const ServerOptions& options);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SERVER_OPTIONS_H_
