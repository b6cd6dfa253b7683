#include "base/address.h"

#include <absl/strings/ascii.h>
#include <arpa/inet.h>
#include <netdb.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <functional>
#include <memory>

#include "base/file.h"
#include "base/text.h"

namespace unstick {
namespace {

absl::StatusOr<Address> UnixAddress(const std::filesystem::path& path) {
  std::error_code error;
  Address address;
  address.path = std::filesystem::absolute(path, error).lexically_normal();
  constexpr size_t kLongest =
      sizeof(sockaddr_un::sun_path) - 1 - kBufferSocketSuffix.size();
  if (error || address.path.size() > kLongest) {
    return Invalid("the socket path {} must have 1 to {} bytes when absolute",
                   Quoted(path.native()), kLongest);
  }
  return address;
}

bool HasComma(const std::string& path) {
  return path.find(',') != std::string::npos;
}

std::string UsualRuntimeDirectory() {
  return fmt::format("/tmp/unstick-{}", geteuid());
}

std::string RuntimeDirectory() {
  const std::string given = Environment("UNSTICK_RUNTIME_DIR");
  return given.empty() ? UsualRuntimeDirectory() : given;
}

absl::Status CheckPrivate(const std::filesystem::path& directory) {
  struct stat info = {};
  if (lstat(directory.c_str(), &info) == 0 &&
      (!S_ISDIR(info.st_mode) || info.st_uid != geteuid() ||
       (info.st_mode & (S_IWGRP | S_IWOTH)) != 0)) {
    return Refused(
        "{} is not a directory that only you can write to: set "
        "UNSTICK_RUNTIME_DIR to one that is",
        directory.native());
  }
  return absl::OkStatus();
}

bool IsHost(std::string_view host) {
  const bool ipv6 = host.starts_with('[') && host.ends_with(']');
  if (ipv6) host = host.substr(1, host.size() - 2);
  return !host.empty() && std::all_of(host.begin(), host.end(), [&](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_' ||
           (ipv6 && c == ':');
  });
}

}  // namespace

bool Address::IsLoopback() const {
  in_addr ipv4 = {};
  if (inet_pton(AF_INET, host.c_str(), &ipv4) == 1) {
    return ntohl(ipv4.s_addr) >> 24 == 127;
  }
  return is_unix() || host == "localhost" || host == "[::1]" || host == "::1";
}

std::string Address::ToString() const {
  return is_unix() ? "unix:" + path : fmt::format("{}:{}", host, port);
}

std::string Address::ToGrpc() const {
  if (!is_unix()) return "dns:///" + ToString();
  std::string uri = "unix:";
  for (char c : path) {
    if (absl::ascii_isalnum(c) || c == '/' || c == '.') {
      uri += c;
    } else {
      uri += fmt::format("%{:02X}", static_cast<uint8_t>(c));
    }
  }
  return uri;
}

absl::StatusOr<Address> ParseAddress(std::string_view text) {
  if (text.starts_with("unix:")) return UnixAddress(text.substr(5));
  const size_t colon = text.rfind(':');
  if (colon != std::string_view::npos && IsHost(text.substr(0, colon))) {
    Address address;
    address.host = text.substr(0, colon);
    const char* end = text.data() + text.size();
    const auto parsed =
        std::from_chars(text.data() + colon + 1, end, address.port);
    if (parsed.ec == std::errc() && parsed.ptr == end) return address;
  }
  return Invalid("{} is not an address: use HOST:PORT or unix:PATH",
                 Quoted(text));
}

absl::StatusOr<Address> DefaultAddress(std::string_view name) {
  const std::filesystem::path directory = RuntimeDirectory();
  RETURN_IF_ERROR(CheckPrivate(directory));
  return UnixAddress(directory / fmt::format("{}.sock", name));
}

absl::StatusOr<Address> DialableAddress(const Address& address) {
  if (!HasComma(address.path)) return address;
  std::error_code error;
  std::filesystem::path directory =
      std::filesystem::absolute(RuntimeDirectory(), error);
  if (error || HasComma(directory)) directory = UsualRuntimeDirectory();
  mkdir(directory.c_str(), 0700);  // If it fails, so does the link.
  RETURN_IF_ERROR(CheckPrivate(directory));
  const std::filesystem::path link =
      directory /
      fmt::format("{:016x}.link", std::hash<std::string>()(address.path));
  std::filesystem::create_symlink(address.path, link, error);
  std::error_code unread;
  if (error && std::filesystem::read_symlink(link, unread) != address.path) {
    return Refused(
        "the socket path {} has a comma, so it is reached through a link, and "
        "{} cannot be made: {}",
        Quoted(address.path), link.native(), error.message());
  }
  return UnixAddress(link);
}

std::string HostName() {
  char name[256] = {};
  gethostname(name, sizeof(name) - 1);
  return name;
}

absl::StatusOr<std::string> LocalAddressToward(const std::string& host) {
  const std::string bare =
      host.starts_with('[') ? host.substr(1, host.size() - 2) : host;
  addrinfo hints = {};
  hints.ai_socktype = SOCK_DGRAM;
  addrinfo* list = nullptr;
  if (const int error = getaddrinfo(bare.c_str(), "1", &hints, &list)) {
    return Unavailable("cannot look up {}: {}", Quoted(host),
                       gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(list,
                                                             freeaddrinfo);
  // IPv4 first, so that hosts with both families choose alike.
  for (int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* peer = list; peer != nullptr; peer = peer->ai_next) {
      if (peer->ai_family != family) continue;
      const Descriptor probe(socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
      sockaddr_storage storage = {};
      auto* local = reinterpret_cast<sockaddr*>(&storage);
      socklen_t size = sizeof(storage);
      char text[NI_MAXHOST];
      char theirs[NI_MAXHOST];
      if (connect(probe.get(), peer->ai_addr, peer->ai_addrlen) == 0 &&
          getsockname(probe.get(), local, &size) == 0 &&
          getnameinfo(local, size, text, sizeof(text), nullptr, 0,
                      NI_NUMERICHOST) == 0 &&
          getnameinfo(peer->ai_addr, peer->ai_addrlen, theirs, sizeof(theirs),
                      nullptr, 0, NI_NUMERICHOST) == 0) {
        return std::string_view(text) == theirs ? "127.0.0.1" : text;
      }
    }
  }
  return Unavailable("this host has no route to {}", Quoted(host));
}

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace unstick
