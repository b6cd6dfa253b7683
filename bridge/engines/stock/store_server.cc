#include "bridge/engines/stock/store_server.h"

#include <netdb.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <vector>

#include "base/text.h"

namespace unstick {

absl::StatusOr<std::unique_ptr<StoreServer>> StoreServer::Start(
    const std::string& ip, std::map<std::string, std::string> published,
    size_t most_clients) {
  std::unique_ptr<StoreServer> server(
      new StoreServer(ip, {std::move(published)}, most_clients));
  RETURN_IF_ERROR(server->Listen());
  server->thread_ = std::jthread(&StoreServer::Serve, server.get());
  return server;
}

StoreServer::~StoreServer() { eventfd_write(stop_.get(), 1); }

absl::Status StoreServer::Listen() {
  addrinfo hints = {};
  hints.ai_flags = AI_NUMERICHOST;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(ip_.c_str(), "0", &hints, &found) != 0) {
    return Invalid("{} is not a numeric address", Quoted(ip_));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found,
                                                             freeaddrinfo);
  stop_ = Descriptor(eventfd(0, EFD_CLOEXEC));
  listener_ = Descriptor(
      socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!stop_.valid() ||
      bind(listener_.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      listen(listener_.get(), SOMAXCONN) != 0 ||
      getsockname(listener_.get(), found->ai_addr, &found->ai_addrlen) != 0) {
    return SystemError("cannot host a store on", ip_);
  }
  // The port lies at the same place in both families.
  port_ = ntohs(reinterpret_cast<sockaddr_in*>(found->ai_addr)->sin_port);
  return absl::OkStatus();
}

void StoreServer::StopListening() { shutdown(listener_.get(), SHUT_RDWR); }

absl::Status StoreServer::Complaint() const {
  const MutexLock lock(mutex_);
  return complaint_;
}

void StoreServer::Serve() {
  int listener = listener_.get();
  while (true) {
    std::vector<pollfd> watched = {{stop_.get(), POLLIN, 0},
                                   {listener, POLLIN, 0}};
    for (const Client& client : clients_) {
      watched.push_back({client.socket.get(), POLLIN, 0});
    }
    if (poll(watched.data(), watched.size(), -1) < 0) continue;
    if (watched[0].revents != 0) return;
    auto client = clients_.begin();
    for (size_t i = 2; i < watched.size(); ++i) {
      const bool stays = watched[i].revents == 0 || ConnectMember(*client);
      client = stays ? std::next(client) : clients_.erase(client);
    }
    if ((watched[1].revents & POLLHUP) != 0) {
      listener = -1;
    } else if (watched[1].revents != 0) {
      Descriptor socket(
          accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      // Out of descriptors: do not spin until some are closed.
      if (!socket.valid()) poll(nullptr, 0, 10);
      if (socket.valid()) clients_.push_back({std::move(socket)});
      if (clients_.size() > most_clients_) clients_.pop_front();
    }
  }
}

bool StoreServer::ConnectMember(Client& client) {
  char bytes[1024];
  const ssize_t size = recv(client.socket.get(), bytes, sizeof(bytes), 0);
  if (size <= 0) return size < 0 && errno == EAGAIN;
  const absl::StatusOr<std::string> answer =
      client.session.Take({bytes, static_cast<size_t>(size)}, store_);
  if (!answer.ok()) {
    const MutexLock lock(mutex_);
    if (!absl::IsInvalidArgument(answer.status()))
      complaint_.Update(answer.status());
    return false;
  }
  // A real client reads each answer, so its socket is never full.
  return send(client.socket.get(), answer->data(), answer->size(),
              MSG_NOSIGNAL) == std::ssize(*answer);
}

}  // namespace unstick
