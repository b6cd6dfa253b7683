#include "clients/cpp/heartbeat.h"

#include "base/mutex.h"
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
    while (SleepUnlessStopped(kSubscriberHeartbeatSeconds, stop)) {
      stream_.Post(Beat(/*leaving=*/false));
    }
  });
}

void Heartbeat::SayGoodbye() {
  thread_ = {};
  stream_.Send(Beat(/*leaving=*/true), 1).IgnoreError();
}

}  // namespace unstick
