#include "bridge/sidecar/buffer_server.h"

#include <poll.h>
#include <sys/socket.h>

#include <utility>

#include "base/text.h"
#include "base/unix_socket.h"
#include "base/wait.h"

namespace unstick {
namespace {

constexpr double kPatienceSeconds = 5;
constexpr size_t kMostWaitingClients = 256;
constexpr int kPollMilliseconds = 200;

}  // namespace

BufferServer::BufferServer(std::string sidecar_id,
                           std::vector<Descriptor> listeners, Lend lend)
    : sidecar_id_(std::move(sidecar_id)),
      listeners_(std::move(listeners)),
      lend_(std::move(lend)),
      thread_([this](const std::stop_token& stop) { Serve(stop); }) {}

BufferServer::~BufferServer() {
  thread_.request_stop();
  // Wakes the thread.
  for (const Descriptor& listener : listeners_) {
    shutdown(listener.get(), SHUT_RDWR);
  }
}

BufferServer::SharedDescriptor BufferServer::Collect(const Ticket& ticket) {
  const MutexLock lock(mutex_);
  return std::exchange(offers_.at(*ticket), std::make_shared<Descriptor>());
}

BufferServer::Ticket BufferServer::Enter(Descriptor descriptor) {
  const MutexLock lock(mutex_);
  const auto offer =
      offers_
          .emplace(RandomId(),
                   std::make_shared<Descriptor>(std::move(descriptor)))
          .first;
  return Ticket(&offer->first, [this, offer](const std::string*) {
    const MutexLock erasing(mutex_);
    offers_.erase(offer);
  });
}

// One thread polls all clients, so one that stalls delays no other.
void BufferServer::Serve(const std::stop_token& stop) {
  struct Client {
    Descriptor socket;
    Clock::time_point deadline;
  };
  std::vector<Client> clients;
  while (!stop.stop_requested()) {
    std::vector<pollfd> polled;
    polled.reserve(clients.size() + listeners_.size());
    for (const Client& client : clients) {
      polled.push_back({client.socket.get(), POLLIN, 0});
    }
    for (const Descriptor& listener : listeners_) {
      if (clients.size() >= kMostWaitingClients) break;
      polled.push_back({listener.get(), POLLIN, 0});
    }
    poll(polled.data(), polled.size(), kPollMilliseconds);

    std::vector<Client> waiting;
    for (size_t i = 0; i < polled.size(); ++i) {
      const bool ready = polled[i].revents != 0;
      if (i >= clients.size()) {
        if (!ready || stop.stop_requested()) continue;
        Descriptor socket(accept4(polled[i].fd, nullptr, nullptr,
                                  SOCK_CLOEXEC | SOCK_NONBLOCK));
        // Out of descriptors: do not spin until some are closed.
        if (!socket.valid()) poll(nullptr, 0, 10);
        if (socket.valid()) {
          waiting.push_back({std::move(socket), After(kPatienceSeconds)});
        }
      } else if (ready) {
        Answer(polled[i].fd);
      } else if (Clock::now() < clients[i].deadline) {
        waiting.push_back(std::move(clients[i]));
      }
    }
    clients = std::move(waiting);
  }
}

void BufferServer::Answer(int client) {
  absl::StatusOr<Packet> request = ReceivePacket(client, kLongestLoanPacket);
  if (!request.ok()) return;
  if (request->text.starts_with(kLoanPrefix)) {
    const Packet loan = lend_(request->text.substr(kLoanPrefix.size()), client);
    return SendPacket(client, loan.text, loan.attached.get()).IgnoreError();
  }
  bool known = request->text == sidecar_id_;
  SharedDescriptor offered;
  {
    const MutexLock lock(mutex_);
    if (const auto offer = offers_.find(request->text);
        offer != offers_.end()) {
      known = true;
      offered = offer->second;
      if (!offered->valid())
        offer->second =
            std::make_shared<Descriptor>(std::move(request->attached));
    }
  }
  // A client that has gone needs no answer.
  SendPacket(client, known ? "ok" : "unknown ticket",
             offered ? offered->get() : -1)
      .IgnoreError();
}

}  // namespace unstick
