#include "bridge/server/options.h"

#include "base/text.h"
#include "base/wait.h"
#include "kernels/core/stream.h"
#include "model/limits.h"
#include "model/names.h"

namespace unstick {

absl::Status CheckOptions(const ServerOptions& options) {
  for (const auto& [flag, seconds] :
       {std::pair("--lease", options.lease_seconds),
        {"--peer-timeout", options.peer_timeout},
        {"--idle-after", options.idle_after},
        {"--join-timeout", options.join_timeout},
        {"--device-timeout", options.device_timeout}}) {
    RETURN_IF_ERROR(CheckSeconds(flag, seconds));
    if (seconds == 0) return Invalid("{} must be above 0", flag);
  }
  for (const auto& [flag, size] :
       {std::pair("--chunk-size", options.chunk_size),
        {"--bucket-size", options.bucket_size}}) {
    if (size % kChunkAlignment != 0 || size > kMaxMessageBytes / 2) {
      return Invalid("{} must be a multiple of {} bytes, up to {}", flag,
                     kChunkAlignment, FormatBytes(kMaxMessageBytes / 2));
    }
  }
  if (!options.join.empty())
    RETURN_IF_ERROR(ParseAddress(options.join).status());
  RETURN_IF_ERROR(CheckAccessOptions(options.access));
  RETURN_IF_ERROR(HttpAddressOf(options).status());
  return options.name.empty() ? absl::OkStatus()
                              : CheckName("--name", options.name);
}

absl::StatusOr<std::vector<Address>> AddressesOf(const ServerOptions& options) {
  std::vector<Address> addresses;
  if (options.listen.empty() && options.join.empty()) {
    ASSIGN_OR_RETURN(addresses.emplace_back(), DefaultAddress());
    addresses.push_back({"", "127.0.0.1", kDefaultPort});
  }
  for (const std::string& text : options.listen) {
    ASSIGN_OR_RETURN(addresses.emplace_back(), ParseAddress(text));
    RETURN_IF_ERROR(CheckExposure(options.access, addresses.back(),
                                  "read and replace the weights"));
  }
  return addresses;
}

absl::StatusOr<std::optional<Address>> HttpAddressOf(
    const ServerOptions& options) {
  if (!options.http) {
    if (!options.listen.empty() || !options.join.empty()) return std::nullopt;
    return Address{"", "127.0.0.1", kDefaultHttpPort};
  }
  const std::string& text = *options.http;
  if (!options.join.empty()) {
    return Invalid(
        "--http is for the coordinator, which shows all its members: it does "
        "not go with --join");
  }
  if (text == "off") return std::nullopt;
  const absl::StatusOr<Address> address = ParseAddress(text);
  if (!address.ok() || address->is_unix())
    return Invalid("--http must be HOST:PORT or off, not {}", Quoted(text));
  RETURN_IF_ERROR(CheckExposure(options.access, *address,
                                "read the status page and the metrics"));
  return *address;
}

absl::StatusOr<std::filesystem::path> StateDirOf(const ServerOptions& options) {
  if (!options.state_dir.empty()) return options.state_dir;
  const std::filesystem::path state = Environment("XDG_STATE_HOME");
  if (!state.empty()) return state / "unstick";
  const std::filesystem::path home = Environment("HOME");
  if (!home.empty()) return home / ".local/state/unstick";
  return Invalid("HOME is not set, so give --state-dir");
}

}  // namespace unstick
