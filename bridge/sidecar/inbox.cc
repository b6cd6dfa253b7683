#include "bridge/sidecar/inbox.h"

namespace unstick {

std::optional<v1::SubscribeRequest> Inbox::ReadOne() {
  v1::SubscribeRequest request;
  if (!read_(request)) return std::nullopt;
  return request;
}

std::optional<v1::SubscribeRequest> Inbox::ReadPastHeartbeats() {
  while (true) {
    std::optional<v1::SubscribeRequest> request = ReadOne();
    if (!request || !request->has_heartbeat()) return request;
    if (request->heartbeat().leaving()) leaving_ = true;
    if (leaving_ || wanted_) return request;
    heard_ = true;
  }
}

std::optional<v1::SubscribeRequest> Inbox::Next() {
  if (!ahead_.valid()) return ReadOne();
  wanted_ = true;
  return ahead_.get();
}

bool Inbox::Overhear() {
  if (!ahead_.valid()) {
    wanted_ = false;
    ahead_ =
        std::async(std::launch::async, [this] { return ReadPastHeartbeats(); });
  }
  return heard_.exchange(false);
}

}  // namespace unstick
