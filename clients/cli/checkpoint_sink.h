// Where `unstick pull` puts a version: straight into the output file.
#ifndef UNSTICK_CLIENTS_CLI_CHECKPOINT_SINK_H_
#define UNSTICK_CLIENTS_CLI_CHECKPOINT_SINK_H_

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "checkpoint/writer.h"
#include "clients/cli/console.h"
#include "clients/cpp/subscriber.h"

namespace unstick::cli {

class CheckpointSink final : public WeightSink {
 public:
  CheckpointSink(Destination destination, Progress& progress)
      : destination_(std::move(destination)), progress_(progress) {}

  absl::Status Start(const v1::Version& version,
                     std::shared_ptr<const Definition> definition) override;
  absl::Status Copy(std::span<const Piece> pieces,
                    std::span<const std::byte> buffer,
                    const Mapping* mapping) override;
  absl::StatusOr<std::vector<Digest>> Digests() override;

  // These two are for after a load that succeeded.
  absl::Status Commit() { return writer_.Commit(model_digest_); }
  const Definition& definition() const { return *definition_; }

 private:
  const Destination destination_;
  Progress& progress_;
  std::shared_ptr<const Definition> definition_;
  CheckpointWriter writer_;
  Digest model_digest_;
  uint64_t resident_ = 0;  // Bytes of the mapping read since it was evicted.
};

}  // namespace unstick::cli

#endif  // UNSTICK_CLIENTS_CLI_CHECKPOINT_SINK_H_
