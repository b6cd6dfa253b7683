#include "bridge/server/socket_paths.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "base/unix_socket.h"

namespace unstick {

SocketPaths::~SocketPaths() {
  for (const std::string& path : paths_) {
    // It may have been removed, and another server may have the name now.
    if (!IsSocketInUse(path)) unlink(path.c_str());
  }
}

absl::Status SocketPaths::Claim(const std::string& path) {
  if (std::count(paths_.begin(), paths_.end(), path) > 0)
    return absl::OkStatus();
  std::error_code error;
  std::filesystem::create_directories(std::filesystem::path(path).parent_path(),
                                      error);
  if (error) return Refused("cannot listen on {}: {}", path, error.message());
  const auto status = std::filesystem::symlink_status(path, error);
  if (std::filesystem::exists(status)) {
    if (!std::filesystem::is_socket(status)) {
      return Refused("cannot listen on {}: it exists and is not a socket",
                     path);
    }
    if (IsSocketInUse(path)) {
      return Refused("cannot listen on {}: another process is listening there",
                     path);
    }
    if (unlink(path.c_str()) != 0) return SystemError("cannot replace", path);
  }
  paths_.push_back(path);
  return absl::OkStatus();
}

}  // namespace unstick
