#include "bridge/access/acceptor.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <climits>
#include <memory>
#include <set>
#include <string>
#include <utility>

#include "base/text.h"
#include "bridge/access/open_files.h"

namespace unstick {
namespace {

constexpr int kStream = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;
constexpr double kSecondsBetweenRefusals = 10;  // In the log.

void SetOption(const Descriptor& fd, int level, int option, int value) {
  setsockopt(fd.get(), level, option, &value, sizeof(value));
}

bool BindAndListen(const Descriptor& fd, const void* name, socklen_t size) {
  return fd.valid() &&
         bind(fd.get(), static_cast<const sockaddr*>(name), size) == 0 &&
         listen(fd.get(), INT_MAX) == 0;
}

// Not valid on a failure, of which errno tells. Fills in a port of 0.
Descriptor ListenAt(const addrinfo& place, uint16_t& port) {
  // The port lies at the same place in both families.
  in_port_t& field = reinterpret_cast<sockaddr_in*>(place.ai_addr)->sin_port;
  field = htons(port);
  Descriptor fd(socket(place.ai_family, kStream, 0));
  if (!fd.valid()) return fd;
  // A restart gets its port back at once. Connections inherit the rest.
  SetOption(fd, SOL_SOCKET, SO_REUSEADDR, 1);
  SetOption(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  SetOption(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, kSilentClientMilliseconds);
  if (place.ai_family == AF_INET6) SetOption(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  socklen_t size = place.ai_addrlen;
  if (!BindAndListen(fd, place.ai_addr, size) ||
      getsockname(fd.get(), place.ai_addr, &size) != 0) {
    return {};
  }
  port = ntohs(field);
  return fd;
}

absl::Status CheckSpare(int descriptor) {
  const OpenFiles files = OpenFiles::Now();
  if (descriptor >= 0 && std::cmp_less(descriptor, files.FirstReserved()))
    return absl::OkStatus();
  return Exhausted(
      "new connections are refused, since the server is near its limit of {} "
      "open files: close clients, or raise `ulimit -n`",
      files.limit);
}

}  // namespace

absl::Status Acceptor::Listen(Address& address) {
  if (!address.is_unix()) return ListenOnTcp(address);
  sockaddr_un name = {};
  name.sun_family = AF_UNIX;
  address.path.copy(name.sun_path, sizeof(name.sun_path) - 1);
  Descriptor fd(socket(AF_UNIX, kStream, 0));
  if (!BindAndListen(fd, &name, sizeof(name)))
    return SystemError("cannot listen on", address.ToString());
  sockets_.push_back({address, std::move(fd), FileId::Of(address.path)});
  return absl::OkStatus();
}

// At all of a name's addresses that this host has.
absl::Status Acceptor::ListenOnTcp(Address& address) {
  const std::string shown = address.ToString();
  const std::string& host = address.host;
  const std::string bare =
      host.starts_with('[') ? host.substr(1, host.size() - 2) : host;
  const bool wildcard =
      options_.both_families && (bare == "0.0.0.0" || bare == "::");
  const size_t before = sockets_.size();
  for (const std::string& name : wildcard
                                     ? std::vector<std::string>{"::", "0.0.0.0"}
                                     : std::vector{bare}) {
    addrinfo hints = {};
    hints.ai_socktype = SOCK_STREAM;
    addrinfo* list = nullptr;
    if (const int error = getaddrinfo(name.c_str(), "0", &hints, &list))
      return Unavailable("cannot listen on {}: {}", shown, gai_strerror(error));
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(list,
                                                               freeaddrinfo);
    std::set<std::string> tried;  // /etc/hosts may give one twice.
    for (const addrinfo* one = list; one != nullptr; one = one->ai_next) {
      if (!tried.emplace(reinterpret_cast<char*>(one->ai_addr), one->ai_addrlen)
               .second) {
        continue;
      }
      Descriptor fd = ListenAt(*one, address.port);
      if (fd.valid()) {
        sockets_.push_back({address, std::move(fd)});
      } else if (errno != EADDRNOTAVAIL && errno != EAFNOSUPPORT) {
        return SystemError("cannot listen on", shown);
      }
    }
    if (sockets_.size() > before) return absl::OkStatus();
  }
  return Unavailable("cannot listen on {}: it is not an address of this host",
                     shown);
}

void Acceptor::Start(Take take) {
  thread_ =
      std::jthread([this, take = std::move(take)](const std::stop_token& stop) {
        Serve(stop, take);
      });
}

void Acceptor::Stop() {
  thread_.request_stop();
  // That also wakes the thread.
  for (const Socket& socket : sockets_) shutdown(socket.fd.get(), SHUT_RDWR);
  if (thread_.joinable()) thread_.join();
}

void Acceptor::Serve(const std::stop_token& stop, const Take& take) {
  std::vector<pollfd> polled;
  polled.reserve(sockets_.size());
  for (const Socket& socket : sockets_)
    polled.push_back({socket.fd.get(), POLLIN, 0});
  while (!stop.stop_requested()) {
    if (poll(polled.data(), polled.size(), 1000) <= 0) continue;
    for (size_t i = 0; i < polled.size() && !stop.stop_requested(); ++i) {
      if (polled[i].revents != 0) Accept(sockets_[i], take);
    }
  }
}

void Acceptor::Accept(const Socket& socket, const Take& take) {
  const int connection =
      accept4(socket.fd.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
  const int error = connection < 0 ? errno : 0;
  const absl::Status spare = CheckSpare(connection);
  if (options_.spare_descriptors ? spare.ok() : connection >= 0)
    return take(socket.address, connection);
  const Descriptor refused(connection);
  if (error == EAGAIN || error == ECONNABORTED) return;
  // The socket stays readable, and the loop would spin.
  if (error != 0) std::this_thread::sleep_for(Seconds(0.02));
  if ((error == 0 || error == EMFILE || error == ENFILE) &&
      Clock::now() >= next_warning_) {
    next_warning_ = After(kSecondsBetweenRefusals);
    spdlog::warn("{}", MessageOf(spare));
  }
}

absl::Status Acceptor::Health() const {
  for (const Socket& socket : sockets_) {
    if (!socket.file || FileId::Of(socket.address.path) == socket.file)
      continue;
    return Unavailable("its socket {} has been removed: restart it",
                       socket.address.path);
  }
  if (sockets_.empty()) return absl::OkStatus();
  const Descriptor next(fcntl(sockets_[0].fd.get(), F_DUPFD_CLOEXEC, 0));
  return CheckSpare(next.get());
}

}  // namespace unstick
