// The sidecar's side of one Publish stream.
#ifndef UNSTICK_BRIDGE_SIDECAR_PUBLISH_SESSION_H_
#define UNSTICK_BRIDGE_SIDECAR_PUBLISH_SESSION_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bridge/sidecar/sidecar.h"
#include "unstick/v1/weights.pb.h"

namespace unstick {

class PublishSession {
 public:
  using Send = std::function<absl::Status(const v1::PublishResponse&)>;

  PublishSession(const Sidecar& sidecar, Send send, Cancelled cancelled)
      : sidecar_(sidecar),
        send_(std::move(send)),
        cancelled_(std::move(cancelled)) {}

  // An error ends the stream.
  absl::Status Handle(const v1::PublishRequest& request);

 private:
  // A step between Ready and Finish.
  struct Step {
    Draft draft;
    double timeout = 0;
    uint64_t chunks = 0;
    Report report = {};
  };

  absl::Status Join(const v1::Join& join);
  absl::Status Begin(const v1::Begin& begin, v1::PublishResponse& response);
  absl::Status Register(const v1::Layout& layout);
  absl::Status DescribeStream(v1::StreamPlan& plan);
  absl::Status TakeChunk(const v1::Chunk& chunk, Step& step);
  absl::Status RunPass(uint64_t offset, uint64_t size, const std::byte* slot,
                       Step& step);
  absl::Status Finish(const v1::Finish& finish, Step step,
                      v1::PublishResponse& response);

  uint64_t stream_size() const {
    return stream_.empty() ? 0 : stream_.back().end();
  }

  const Sidecar& sidecar_;
  const Send send_;
  const Cancelled cancelled_;

  std::string run_;
  uint32_t rank_ = 0;
  bool shared_ = false;
  std::unique_ptr<Coordinator::Member> member_;

  std::shared_ptr<const Layout> layout_;
  std::vector<StreamEntry> stream_;
  std::unique_ptr<SharedBuffer> ring_;
  BufferServer::Ticket ticket_;
  std::optional<Step> step_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_PUBLISH_SESSION_H_
