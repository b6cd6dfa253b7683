#include "clients/cpp/heartbeat.h"

#include <condition_variable>
#include <mutex>

#include "base/wait.h"
#include "proto/sync_words.h"

namespace unstick {
namespace {

v1::SubscribeRequest Beat(bool leaving) {
  v1::SubscribeRequest request;
  request.mutable_heartbeat()->set_leaving(leaving);
  return request;
}

}  // namespace

Heartbeat::Heartbeat(SubscribeStream& stream) : stream_(stream) {
  stream_.Post(Beat(/*leaving=*/false));  // Before any load.
  thread_ = std::jthread([this](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any stopped;
    while (!stopped.wait_until(lock, stop, After(kSubscriberHeartbeatSeconds),
                               [&] { return stop.stop_requested(); })) {
      stream_.Post(Beat(/*leaving=*/false));
    }
  });
}

void Heartbeat::SayGoodbye() {
  thread_ = {};
  stream_.Send(Beat(/*leaving=*/true), 1).IgnoreError();
}

}  // namespace unstick
