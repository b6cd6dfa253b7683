// A checkpoint's fp32, bf16, fp16 and block-fp8 weights, read as fp32 under the
// names that a run would give them.
#ifndef UNSTICK_CLIENTS_CLI_FLOAT_CHECKPOINT_H_
#define UNSTICK_CLIENTS_CLI_FLOAT_CHECKPOINT_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "checkpoint/reader.h"
#include "model/definition.h"
#include "unstick/v1/stats.pb.h"

namespace unstick::cli {

// Tensors whose figures are given together, by position in the manifest.
struct Group {
  std::string name;
  std::vector<size_t> tensors;
};

class FloatCheckpoint {
 public:
  // How many elements to read at a time.
  static constexpr uint64_t kChunk = uint64_t{1} << 20;

  // Refuses a checkpoint that has no such weights, or only kept ones.
  static absl::StatusOr<FloatCheckpoint> Open(const std::string& path,
                                              const Settings& settings,
                                              const std::vector<Tie>& ties);

  // With the dtypes as stored. Here `rounded` marks the tensors that can be
  // read: those of those dtypes that no keep pattern matches.
  const Manifest& manifest() const { return manifest_; }
  const Rounding& rounding() const { return rounding_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  // Of the tensors that can be read.
  uint64_t bytes() const;
  // The names of the others.
  std::vector<std::string> LeftOut() const;
  // Layers in their order, single tensors, or else one group of all.
  std::vector<Group> Groups(v1::Detail detail) const;

  // Fills `to`. Refuses tied tensors whose stored copies differ there.
  absl::Status Read(size_t tensor, uint64_t first, std::span<float> to);

 private:
  explicit FloatCheckpoint(Checkpoint checkpoint);
  absl::Status ReadShard(size_t shard, uint64_t first, std::span<float> to);

  Checkpoint checkpoint_;
  Manifest manifest_;
  Rounding rounding_;
  std::vector<std::vector<size_t>> copies_;  // Each tensor's shards.
  std::vector<std::string> warnings_;
  std::vector<float> copy_;
};

}  // namespace unstick::cli

#endif  // UNSTICK_CLIENTS_CLI_FLOAT_CHECKPOINT_H_
