// A TCPStore that hands a group's id to an engine's workers. Thread-safe.
#ifndef UNSTICK_BRIDGE_ENGINES_STOCK_STORE_SERVER_H_
#define UNSTICK_BRIDGE_ENGINES_STOCK_STORE_SERVER_H_

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <thread>

#include "base/file.h"
#include "base/mutex.h"
#include "bridge/engines/stock/store_protocol.h"

namespace unstick {

class StoreServer {
 public:
  // Listens on a free port of the numeric address `ip`. A client beyond
  // `most_clients` takes the place of the oldest.
  static absl::StatusOr<std::unique_ptr<StoreServer>> Start(
      const std::string& ip, std::map<std::string, std::string> published,
      size_t most_clients);
  ~StoreServer();

  const std::string& ip() const { return ip_; }
  uint16_t port() const { return port_; }

  // Those that have connected stay, since PyTorch may poll its store.
  void StopListening();

  // What a client first asked for in vain, if any did.
  absl::Status Complaint() const;

 private:
  struct Client {
    Descriptor socket;
    StoreSession session = {};
  };

  StoreServer(std::string ip, Store store, size_t most_clients)
      : ip_(std::move(ip)),
        store_(std::move(store)),
        most_clients_(most_clients) {}

  absl::Status Listen();
  void Serve();
  bool ConnectMember(Client& client);

  const std::string ip_;
  uint16_t port_ = 0;
  Descriptor listener_;
  Descriptor stop_;

  Store store_;
  const size_t most_clients_;
  std::list<Client> clients_;

  mutable Mutex mutex_;
  absl::Status complaint_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_STOCK_STORE_SERVER_H_
