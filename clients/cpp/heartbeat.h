// Shows the sidecar that a subscriber is alive, from a thread of its own.
#ifndef UNSTICK_CLIENTS_CPP_HEARTBEAT_H_
#define UNSTICK_CLIENTS_CPP_HEARTBEAT_H_

#include <thread>

#include "clients/cpp/connection.h"

namespace unstick {

class Heartbeat {
 public:
  // The stream has been opened, and outlives this.
  explicit Heartbeat(SubscribeStream& stream);
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;

  // Without this, the subscriber is missed.
  void SayGoodbye();

 private:
  SubscribeStream& stream_;
  std::jthread thread_;
};

}  // namespace unstick

#endif  // UNSTICK_CLIENTS_CPP_HEARTBEAT_H_
