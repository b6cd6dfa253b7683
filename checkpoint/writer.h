// Writes served weights as OUT.safetensors, or as a Hugging Face folder.
// docs/formats.md describes both. The same weights give the same bytes.
#ifndef UNSTICK_CHECKPOINT_WRITER_H_
#define UNSTICK_CHECKPOINT_WRITER_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/status.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/staged_output.h"
#include "model/definition.h"

namespace unstick {

struct Destination {
  std::filesystem::path path;
  bool overwrite = false;  // Also replace a file that Unstick did not write.

  bool is_folder() const { return path.extension() != ".safetensors"; }
};

// Refuses a destination that holds anything but an earlier output.
absl::Status CheckDestination(const Destination& destination);

// Nothing is left behind unless Commit succeeds.
class CheckpointWriter {
 public:
  static absl::StatusOr<CheckpointWriter> Create(
      Destination destination, std::shared_ptr<const Definition> definition,
      uint64_t step);

  // `tensor` is a position in the manifest, and `offset` counts bytes.
  absl::Status Write(size_t tensor, uint64_t offset,
                     std::span<const std::byte> bytes);

  // Reads back what was written.
  absl::StatusOr<std::vector<Digest>> Digests() const;

  absl::Status Commit(const Digest& model_digest);

 private:
  std::string Header(const Digest& model_digest) const;
  absl::Status WriteFolderFiles(const Digest& model_digest) const;

  Destination destination_;
  std::shared_ptr<const Definition> definition_;
  uint64_t step_ = 0;
  std::unique_ptr<StagedOutput> output_;
  File file_;
  std::vector<StoredTensor> tensors_;  // In the manifest's order.
  uint64_t data_start_ = 0;
};

}  // namespace unstick

#endif  // UNSTICK_CHECKPOINT_WRITER_H_
