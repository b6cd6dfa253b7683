// One rank of a trainer. Not thread-safe.
#ifndef UNSTICK_CLIENTS_CPP_PUBLISHER_H_
#define UNSTICK_CLIENTS_CPP_PUBLISHER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "clients/cpp/connection.h"
#include "clients/cpp/tensor.h"
#include "model/definition.h"

namespace unstick {

struct PublisherOptions {
  ConnectOptions connect = {};
  std::string run = {};  // Empty: "default".
  uint32_t rank = 0;
  uint32_t world_size = 1;
  // The same on all ranks, and new at each launch. Empty: UNSTICK_LAUNCH,
  // or torchrun's --rdzv-id.
  std::string launch = {};
  Settings settings = {};
};

class Publisher {
 public:
  // Copies `part` of the packed elements of the layout's shard to `to`.
  using ShardReader =
      std::function<absl::Status(size_t shard, FlatRange part, std::byte* to)>;

  static absl::StatusOr<std::unique_ptr<Publisher>> Connect(
      PublisherOptions options);

  // Every rank calls this with the same step. It returns once the version is
  // committed, or is refused on all ranks. The masters are only read. If the
  // connection is lost, it connects again and retries once.
  absl::StatusOr<v1::Version> Publish(std::span<const MasterTensor> masters,
                                      uint64_t step,
                                      std::vector<Tie> ties = {});

  // The same, for masters that are not in memory.
  absl::StatusOr<v1::Version> Publish(const Layout& layout,
                                      const ShardReader& read, uint64_t step);

 private:
  // All that a lost connection takes with it.
  struct Session {
    std::unique_ptr<Connection> connection;
    std::unique_ptr<PublishStream> stream;
    v1::Transport transport = v1::TRANSPORT_UNSPECIFIED;
    std::optional<Layout> registered;
    std::string gpu;  // As registered.
    v1::StreamPlan plan;
    std::vector<StreamEntry> entries;
    MappedBuffer ring;
  };
  // One step's masters.
  struct Source {
    const Layout* layout = nullptr;  // Null if this rank cannot publish.
    std::function<absl::Status(std::span<const ChunkPart>, gpu::PlacedBuffer)>
        fill = {};
    gpu::Card card = {};  // On which a chunk may be, if any.
    bool any_on_gpu = false;
  };
  using Reply = absl::StatusOr<v1::PublishResponse>;

  explicit Publisher(PublisherOptions options) : options_(std::move(options)) {}

  // `problem` is why the source has no layout, or comes up while sending.
  absl::StatusOr<v1::Version> PublishOrFail(const Source& source, uint64_t step,
                                            absl::Status problem);
  absl::Status Join();
  Reply Attempt(const Source& source, uint64_t step, absl::Status& problem);
  absl::Status Adopt(const Source& source, const v1::Ready& ready);
  absl::Status SendChunks(const Source& source, gpu::PlacedBuffer ring,
                          absl::Status& problem);
  // The answer is a failure, or of the kind that is `due`.
  Reply Ask(const v1::PublishRequest& request,
            v1::PublishResponse::KindCase due);
  void WarnOfSaturation(const v1::Version& version);
  double patience() const { return options_.connect.timeout + kGraceSeconds; }

  PublisherOptions options_;
  v1::Epoch epoch_;
  std::string gpu_;  // Whose sidecar it looks for.
  bool warned_of_saturation_ = false;
  std::unique_ptr<Session> session_;
};

}  // namespace unstick

#endif  // UNSTICK_CLIENTS_CPP_PUBLISHER_H_
