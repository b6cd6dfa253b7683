#include "bridge/web/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <vector>

#include "base/text.h"

namespace unstick::web {
namespace {

// Browsers send along the cookies of every other server on the host.
constexpr size_t kLongestHead = 32 << 10;
constexpr size_t kMostClients = 64;
constexpr double kReadSeconds = 10;
constexpr double kWriteSeconds = 30;
constexpr int kSweepMilliseconds = 1000;

bool IsWhole(std::string_view head) {
  return head.find("\n\r\n") != std::string_view::npos ||
         head.find("\n\n") != std::string_view::npos;
}

// IPv4 if the name has both, as most clients try that.
const addrinfo* Preferred(const addrinfo* list) {
  for (const addrinfo* one = list; one != nullptr; one = one->ai_next) {
    if (one->ai_family == AF_INET) return one;
  }
  return list;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(Address address,
                                                          Tls tls,
                                                          Answer answer) {
  std::unique_ptr<Listener> listener(
      new Listener(std::move(address), std::move(tls), std::move(answer)));
  RETURN_IF_ERROR(listener->Bind());
  listener->thread_ =
      std::jthread(std::bind_front(&Listener::Serve, listener.get()));
  return listener;
}

Listener::~Listener() {
  thread_.request_stop();
  if (wake_.valid()) eventfd_write(wake_.get(), 1);
}

absl::Status Listener::Bind() {
  const std::string& host = address_.host;
  const std::string bare =
      host.starts_with('[') ? host.substr(1, host.size() - 2) : host;
  addrinfo hints = {};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* list = nullptr;
  if (const int error = getaddrinfo(
          bare.c_str(), std::to_string(address_.port).c_str(), &hints, &list)) {
    return Invalid("cannot look up {}: {}", Quoted(host), gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(list,
                                                             freeaddrinfo);
  const addrinfo* found = Preferred(list);
  const std::string name = address_.ToString();
  wake_ = Descriptor(eventfd(0, EFD_CLOEXEC));
  socket_ = Descriptor(
      socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  // A restart gets its port back at once, but no two servers share one.
  const int on = 1;
  socklen_t size = found->ai_addrlen;
  if (!wake_.valid() || !socket_.valid() ||
      setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) !=
          0 ||
      bind(socket_.get(), found->ai_addr, size) != 0 ||
      listen(socket_.get(), SOMAXCONN) != 0 ||
      getsockname(socket_.get(), found->ai_addr, &size) != 0) {
    return SystemError("cannot listen on", name);
  }
  // The port lies at the same place in both families.
  address_.port =
      ntohs(reinterpret_cast<sockaddr_in*>(found->ai_addr)->sin_port);
  return absl::OkStatus();
}

void Listener::Serve(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    std::vector<pollfd> watched = {{wake_.get(), POLLIN, 0},
                                   {socket_.get(), POLLIN, 0}};
    for (const Client& client : clients_) {
      watched.push_back(client.wire.awaited());
    }
    if (poll(watched.data(), watched.size(),
             clients_.empty() ? -1 : kSweepMilliseconds) < 0) {
      continue;
    }
    const Clock::time_point now = Clock::now();
    auto client = clients_.begin();
    for (size_t i = 2; i < watched.size() && !stop.stop_requested(); ++i) {
      bool stays = true;
      if (watched[i].revents != 0) {
        stays = client->phase == Client::Phase::kWriting ? Write(*client)
                                                         : Read(*client);
      }
      client = stays && now < client->deadline ? std::next(client)
                                               : clients_.erase(client);
    }
    if (watched[1].revents != 0) Accept();
  }
}

void Listener::Accept() {
  Descriptor socket(
      accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket.valid()) {
    // Out of descriptors, the port stays readable, and the loop would spin.
    if (errno != EAGAIN) std::this_thread::sleep_for(Seconds(0.05));
    return;
  }
  clients_.push_back(
      {Wire(std::move(socket), tls_().get()), After(kReadSeconds)});
  if (clients_.size() > kMostClients) clients_.pop_front();
}

bool Listener::Read(Client& client) {
  char bytes[Wire::kReadSize];
  const std::optional<size_t> size = client.wire.Read(bytes);
  if (!size) return false;
  if (client.phase == Client::Phase::kDraining) return true;
  client.bytes.append(bytes, *size);
  if (client.bytes.size() < kLongestHead && !IsWhole(client.bytes)) return true;
  client.bytes =
      answer_(std::string_view(client.bytes).substr(0, kLongestHead));
  client.phase = Client::Phase::kWriting;
  client.deadline = After(kWriteSeconds);
  return Write(client);
}

bool Listener::Write(Client& client) {
  const std::optional<size_t> size =
      client.wire.Write(std::string_view(client.bytes).substr(client.sent));
  if (!size) return false;
  client.sent += *size;
  if (client.sent == client.bytes.size()) {
    client.wire.EndWriting();
    client.phase = Client::Phase::kDraining;
  }
  return true;
}

}  // namespace unstick::web
