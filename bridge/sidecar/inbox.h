// A subscriber's messages. gRPC's reads block, so while the session is busy
// with one request, a thread reads ahead for the heartbeats behind it.
#ifndef UNSTICK_BRIDGE_SIDECAR_INBOX_H_
#define UNSTICK_BRIDGE_SIDECAR_INBOX_H_

#include <atomic>
#include <functional>
#include <future>
#include <optional>
#include <utility>

#include "unstick/v1/weights.pb.h"

namespace unstick {

class Inbox {
 public:
  // False at the stream's end.
  using Read = std::function<bool(v1::SubscribeRequest&)>;

  explicit Inbox(Read read) : read_(std::move(read)) {}
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;
  // Waits for a read that is under way, which the next heartbeat ends.
  ~Inbox() { wanted_ = true; }

  // Waits. Nothing at the stream's end.
  std::optional<v1::SubscribeRequest> Next();

  // Does not wait: whether a heartbeat has come since the last call. Only for
  // a subscriber that sends them.
  bool Overhear();
  // Whether a goodbye has been overheard.
  bool leaving() const { return leaving_; }

 private:
  std::optional<v1::SubscribeRequest> ReadOne();
  std::optional<v1::SubscribeRequest> ReadPastHeartbeats();

  const Read read_;
  std::atomic<bool> wanted_ = false;  // Hand over the next, whatever it is.
  std::atomic<bool> heard_ = false;
  std::atomic<bool> leaving_ = false;
  std::future<std::optional<v1::SubscribeRequest>> ahead_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_INBOX_H_
