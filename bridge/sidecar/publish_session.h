// The sidecar's side of one Publish stream. session_states.h lists its
// transitions.
#ifndef UNSTICK_BRIDGE_SIDECAR_PUBLISH_SESSION_H_
#define UNSTICK_BRIDGE_SIDECAR_PUBLISH_SESSION_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "bridge/sidecar/master_file.h"
#include "bridge/sidecar/scale_writer.h"
#include "bridge/sidecar/session_states.h"
#include "bridge/sidecar/sidecar.h"
#include "unstick/v1/weights.pb.h"

namespace unstick {

class PublishSession {
 public:
  using Send = std::function<absl::Status(const v1::PublishResponse&)>;

  PublishSession(const Sidecar& sidecar, Send send, Cancelled cancelled)
      : sidecar_(sidecar),
        send_(std::move(send)),
        cancelled_(std::move(cancelled)),
        ring_(sidecar.staging) {}

  // An error ends the stream, and the loss of the coordinator is one.
  absl::Status Handle(const v1::PublishRequest& request);

 private:
  // A step between Ready and Finish.
  struct Step {
    uint64_t number = 0;
    uint64_t draft = 0;
    double timeout = 0;
    std::shared_ptr<SharedBuffer> ring = {};
    BufferServer::Ticket ticket = {};
    uint64_t chunks = 0;
    std::vector<Tally> tallies = {};
    std::vector<uint32_t> sample = {};  // The bits of its sampled masters.
    bool compared = true;  // Until a chunk finds nothing to compare with.
    double round_seconds = 0;
    double waited_seconds = 0;  // For a buffer that was leased.
    absl::Status error = {};
  };

  absl::Status Join(const v1::Join& join, v1::PublishResponse& response);
  absl::Status Begin(const v1::Begin& begin, v1::PublishResponse& response);
  void MakeRoom(uint64_t size);
  absl::Status Register(const v1::Begin& begin);
  absl::Status Prepare(const v1::ConnectRankResponse& opened, bool registered,
                       Clock::time_point patience, Step& step,
                       v1::Ready& ready);
  absl::Status TakeChunk(const v1::Chunk& chunk, Step& step);
  absl::Status ReadFile(Step& step);
  // `slot` is null for masters that are read in place.
  absl::Status RunPass(uint64_t offset, uint64_t size, const std::byte* slot,
                       Step& step);
  // Adds the picks of the jobs' sampled masters, or if they are read in place
  // their bits.
  void AddToSample(std::span<const PassJob> jobs,
                   std::span<const size_t> shard_of_job, const std::byte* slot,
                   Step& step) const;
  absl::Status SendSample(std::span<const uint32_t> sample,
                          v1::ConnectRankRequest::Report& report);
  absl::Status Finish(const v1::Finish& finish, Step step,
                      v1::PublishResponse& response);
  absl::StatusOr<v1::ConnectRankResponse> Ask(v1::ConnectRankRequest request,
                                              const absl::Status& problem);

  bool in_place() const { return !file_offsets_.empty(); }
  uint64_t chunk_size() const {
    return in_place() ? stream_size() : sidecar_.ChunkSize(ring_location_);
  }
  uint32_t slots() const {
    return ring_location_ == Location::kGpu ? 1 : kHostRingSlots;
  }
  uint64_t stream_size() const {
    return stream_.empty() ? 0 : stream_.back().end();
  }

  const Sidecar& sidecar_;
  const Send send_;
  const Cancelled cancelled_;

  StateMachine<PublishRules> state_;
  std::string run_;
  std::vector<std::string> warnings_;  // That its client is yet to get.
  bool shared_ = false;
  std::shared_ptr<const void> counted_;
  std::unique_ptr<RankDialogue> connection_;

  std::shared_ptr<const Layout> layout_;
  std::vector<StreamEntry> stream_;
  std::unique_ptr<Ingest> ingest_;
  std::unique_ptr<ScaleWriter> scales_;
  Location ring_location_ = Location::kHost;
  Staging::Area ring_;
  std::vector<uint64_t> file_offsets_;
  std::optional<MasterFile> file_;  // From the first chunk on.
  Step step_;                       // Empty outside of kInStep.
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_PUBLISH_SESSION_H_
