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
#include "model/saved_model.h"

namespace unstick {

struct Destination {
  std::filesystem::path path;
  bool overwrite = false;  // Also replace a file that Unstick did not write.
  // If not 0, a folder's weights are in files of about this size, unless they
  // are an adapter.
  uint64_t part_bytes = 0;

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

  // `tensor` is a position in the run's manifest, and `offset` counts bytes.
  absl::Status Write(size_t tensor, uint64_t offset,
                     std::span<const std::byte> bytes);

  // Reads back what was written, as the run's tensors. Only before Commit.
  absl::StatusOr<std::vector<Digest>> Digests() const;

  absl::Status Commit(const Digest& model_digest);

 private:
  struct Part {
    std::string name;
    File file = {};
    std::vector<StoredTensor> tensors = {};
    uint64_t data_start = 0;
  };

  struct Place {
    size_t part = 0;
    uint64_t offset = 0;  // In its file.
  };

  absl::Status CreateParts();
  std::string Header(const Part& part, const Digest& model_digest) const;
  absl::Status Transpose(size_t saved) const;
  absl::Status WriteCopies() const;
  absl::Status WriteFolderFiles(const Digest& model_digest) const;

  Destination destination_;
  std::shared_ptr<const Definition> definition_;
  SavedModel saved_;
  uint64_t step_ = 0;
  std::unique_ptr<StagedOutput> output_;
  std::vector<Part> parts_;
  std::vector<Place> places_;   // For each saved tensor, and then each copy.
  std::vector<size_t> copied_;  // The saved tensor that each copy repeats.
};

}  // namespace unstick

#endif  // UNSTICK_CHECKPOINT_WRITER_H_
