// Gloo over TCP, for host memory.
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <map>
#include <thread>

#include "base/address.h"
#include "base/file.h"
#include "base/mailbox.h"
#include "base/text.h"
#include "bridge/transport/communicator.h"

namespace unstick {
namespace {

template <typename Body>
absl::Status Caught(const Body& body) {
  try {
    body();
    return absl::OkStatus();
  } catch (const std::exception& error) {
    return Internal("Gloo: {}", Printable(error.what()));
  }
}

std::chrono::milliseconds Milliseconds(double seconds) {
  return std::chrono::milliseconds(static_cast<int64_t>(seconds * 1000) + 1);
}

// A sidecar on the coordinator's host has no address of its own to go by.
absl::StatusOr<std::string> ListeningAddress(
    const v1::LinkCommand::Start& start) {
  const std::string& peer = start.place().peer_ip();
  if (peer.empty()) return "127.0.0.1";
  if (!Address{"", start.ip()}.IsLoopback()) return start.ip();
  return LocalAddressToward(peer);
}

// Gloo can wait for only one buffer at a time, so each direction of each pair
// has a thread that waits for its transfers in order.
class Waiter {
 public:
  struct Posted {
    std::unique_ptr<gloo::transport::UnboundBuffer> buffer;
    Communicator::Done done;
  };

  explicit Waiter(bool sends)
      : thread_([this, sends] {
          posted_.Drain([&](Posted& one) { return Wait(one, sends); });
        }) {}
  ~Waiter() { posted_.Close(absl::CancelledError()); }

  void Add(Posted posted) { posted_.Push(std::move(posted)); }

 private:
  static bool Wait(Posted& one, bool sends) {
    // A receive is posted long before its turn. The coordinator knows whether a
    // round gets on, and has this process killed if not.
    constexpr std::chrono::hours kLongest(24);
    const absl::Status status = Caught([&] {
      sends ? one.buffer->waitSend(kLongest) : one.buffer->waitRecv(kLongest);
    });
    one.done(status);
    return status.ok();
  }

  Mailbox<Posted> posted_;
  std::jthread thread_;
};

class GlooCommunicator final : public Communicator {
 public:
  absl::Status Open(const v1::LinkCommand::Start& start) {
    gloo::transport::tcp::attr where;
    where.iface = Environment("GLOO_SOCKET_IFNAME");
    if (where.iface.empty()) {
      ASSIGN_OR_RETURN(where.hostname, ListeningAddress(start));
    }
    return Caught([&] {
      device_ = gloo::transport::tcp::CreateDevice(where);
      context_ = device_->createContext(static_cast<int>(start.place().rank()),
                                        static_cast<int>(start.place().size()));
      // For connecting, when all links are known to be listening. Gloo waits
      // five times this long for that.
      context_->setTimeout(Milliseconds(start.peer_timeout_seconds() / 5));
    });
  }

  absl::StatusOr<std::vector<std::string>> Endpoints() override {
    std::vector<std::string> endpoints(context_->size);
    RETURN_IF_ERROR(Caught([&] {
      for (int peer = 0; peer < context_->size; ++peer) {
        if (peer == context_->rank) continue;
        const auto bytes = context_->createPair(peer)->address().bytes();
        endpoints[peer].assign(bytes.begin(), bytes.end());
      }
    }));
    return endpoints;
  }

  absl::Status Connect(std::span<const std::string> endpoints) override {
    return Caught([&] {
      for (int peer = 0; peer < context_->size; ++peer) {
        if (peer == context_->rank) continue;
        context_->getPair(peer)->connect(
            std::vector<char>(endpoints[peer].begin(), endpoints[peer].end()));
      }
    });
  }

  absl::StatusOr<LinkBuffer> Map(int fd, uint64_t size,
                                 bool /*on_gpu*/) override {
    ASSIGN_OR_RETURN(Mapping mapping,
                     Mapping::Create(fd, size, /*writable=*/true));
    const auto owner = std::make_shared<Mapping>(std::move(mapping));
    return LinkBuffer(owner, owner->bytes().data());
  }

  void Carry(std::span<const Transfer> group, Done done) override {
    const auto left = std::make_shared<std::atomic<size_t>>(group.size());
    const Done one_done = [left, done](const absl::Status& status) {
      if (!status.ok() || --*left == 0) done(status);
    };
    const absl::Status posted = Caught([&] {
      for (const auto& [send, peer, bytes] : group) {
        auto buffer = context_->createUnboundBuffer(bytes.data(), bytes.size());
        const auto rank = static_cast<int>(peer);
        send ? buffer->send(rank, kSlot) : buffer->recv(rank, kSlot);
        waiters_.try_emplace({peer, send}, send)
            .first->second.Add({std::move(buffer), one_done});
      }
    });
    if (!posted.ok()) done(posted);
  }

 private:
  static constexpr uint64_t kSlot = 0;  // Order alone matches the two ends.

  std::shared_ptr<gloo::transport::Device> device_;
  std::shared_ptr<gloo::transport::Context> context_;
  std::map<std::pair<uint32_t, bool>, Waiter> waiters_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> MakeGlooCommunicator(
    const v1::LinkCommand::Start& start) {
  auto communicator = std::make_unique<GlooCommunicator>();
  RETURN_IF_ERROR(communicator->Open(start));
  return communicator;
}

}  // namespace unstick
