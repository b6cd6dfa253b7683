#include "bridge/server/server.h"

#include <spdlog/spdlog.h>

#include <filesystem>
#include <utility>

#include "base/address.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "bridge/device/cpu_device.h"
#include "bridge/server/grpc_server.h"
#include "bridge/server/socket_paths.h"
#include "bridge/sidecar/sidecar.h"

namespace unstick {
namespace {

absl::Status CheckOptions(const ServerOptions& options) {
  RETURN_IF_ERROR(CheckSeconds("--lease", options.lease_seconds));
  if (options.lease_seconds == 0) return Invalid("--lease must be above 0");
  if (options.chunk_size == 0 || options.chunk_size % kChunkAlignment != 0 ||
      options.chunk_size > kMaxMessageBytes / 2) {
    return Invalid("--chunk-size must be a multiple of {} bytes, up to {}",
                   kChunkAlignment, FormatBytes(kMaxMessageBytes / 2));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Address>> AddressesOf(const ServerOptions& options) {
  std::vector<Address> addresses;
  if (options.listen.empty()) {
    ASSIGN_OR_RETURN(addresses.emplace_back(), DefaultAddress());
    addresses.push_back({"", "127.0.0.1", kDefaultPort});
  }
  for (const std::string& text : options.listen) {
    ASSIGN_OR_RETURN(addresses.emplace_back(), ParseAddress(text));
    if (!addresses.back().IsLoopback() && !options.insecure) {
      return Refused(
          "anyone who can reach {} could read and replace the weights: add "
          "--insecure if that network is trusted",
          text);
    }
  }
  return addresses;
}

absl::StatusOr<std::filesystem::path> StateDirOf(const ServerOptions& options) {
  if (!options.state_dir.empty()) return options.state_dir;
  const std::filesystem::path state = Environment("XDG_STATE_HOME");
  if (!state.empty()) return state / "unstick";
  const std::filesystem::path home = Environment("HOME");
  if (!home.empty()) return home / ".local/state/unstick";
  return Invalid("HOME is not set, so give --state-dir");
}

absl::StatusOr<std::unique_ptr<Device>> DeviceOf(const ServerOptions& options) {
  if (options.device == "auto" || options.device == "cpu") {
    return MakeCpuDevice(options.threads);
  }
  if (options.device.starts_with("cuda:")) {
    return Refused("--device {}: this release serves from the CPU only",
                   options.device);
  }
  return Invalid("--device must be auto, cpu or cuda:N, not {}",
                 Quoted(options.device));
}

}  // namespace

// In the order of their dependencies, so they end in the reverse.
struct Server::Parts {
  std::unique_ptr<Device> device;
  std::unique_ptr<WeightStore> store;
  std::unique_ptr<Coordinator> coordinator;
  SocketPaths paths;
  std::unique_ptr<BufferServer> buffers;
  std::unique_ptr<Sidecar> sidecar;
  std::unique_ptr<GrpcServer> grpc;
};

Server::Server() : parts_(std::make_unique<Parts>()) {}
Server::~Server() = default;

absl::StatusOr<std::unique_ptr<Server>> Server::Start(
    const ServerOptions& options) {
  RETURN_IF_ERROR(CheckOptions(options));
  ASSIGN_OR_RETURN(std::vector<Address> addresses, AddressesOf(options));
  ASSIGN_OR_RETURN(const std::filesystem::path state_dir, StateDirOf(options));
  std::unique_ptr<Server> server(new Server());
  Parts& parts = *server->parts_;

  ASSIGN_OR_RETURN(parts.device, DeviceOf(options));
  const uint64_t budget = options.memory_budget > 0
                              ? options.memory_budget
                              : parts.device->Capacity() / 5 * 4;
  parts.store = std::make_unique<WeightStore>(*parts.device, budget,
                                              kRingSlots * options.chunk_size);
  ASSIGN_OR_RETURN(Ledger ledger, Ledger::Open(state_dir));
  ASSIGN_OR_RETURN(parts.coordinator,
                   Coordinator::Create(std::move(ledger), *parts.store));

  const std::string id = RandomId();
  const std::string buffer_socket = "unstick-" + id;
  std::vector<Descriptor> listeners;
  ASSIGN_OR_RETURN(listeners.emplace_back(),
                   ListenForPackets("@" + buffer_socket));
  for (const Address& address : addresses) {
    if (!address.is_unix()) continue;
    const std::string beside = address.path + std::string(kBufferSocketSuffix);
    RETURN_IF_ERROR(parts.paths.Claim(address.path));
    RETURN_IF_ERROR(parts.paths.Claim(beside));
    ASSIGN_OR_RETURN(listeners.emplace_back(), ListenForPackets(beside));
  }
  parts.buffers = std::make_unique<BufferServer>(id, std::move(listeners));
  parts.sidecar = std::make_unique<Sidecar>(
      Sidecar{id, buffer_socket, options.chunk_size, options.lease_seconds,
              *parts.device, *parts.store, *parts.buffers, *parts.coordinator});
  ASSIGN_OR_RETURN(parts.grpc, GrpcServer::Start(*parts.sidecar, addresses));

  for (const Address& address : addresses) {
    server->addresses_.push_back(address.ToString());
  }
  spdlog::info(
      "device {} ({}){}", parts.device->Name(), parts.device->KernelName(),
      options.device == "auto" ? ", the only one in this release" : "");
  spdlog::info("memory budget {}, state in {}", FormatBytes(budget),
               state_dir.native());
  return server;
}

}  // namespace unstick
