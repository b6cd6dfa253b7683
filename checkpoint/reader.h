// A safetensors file or Hugging Face folder, read piece by piece.
#ifndef UNSTICK_CHECKPOINT_READER_H_
#define UNSTICK_CHECKPOINT_READER_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/status.h"
#include "checkpoint/safetensors.h"
#include "model/definition.h"
#include "model/layout.h"

namespace unstick {

class Checkpoint {
 public:
  // `ties` adds to those that the checkpoint itself records.
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& path,
                                         std::vector<Tie> ties = {});

  // Each stored tensor, whole.
  const Layout& layout() const { return layout_; }
  const ModelFiles& files() const { return files_; }
  uint64_t bytes() const { return bytes_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  // Whether replacing `path` would destroy some of this checkpoint.
  bool IsStoredAt(const std::filesystem::path& path) const;

  // Fails if the file has been written to since Open.
  absl::Status Read(size_t shard, FlatRange part, std::byte* to) const;

 private:
  struct Place {
    size_t file;
    uint64_t offset;
  };

  absl::Status AddFile(const std::filesystem::path& path);
  absl::Status CheckIndex(
      const std::map<std::string, std::string>& index) const;
  void AddRecordedTies();
  absl::Status AddTiedHead();
  absl::StatusOr<bool> AreEqual(size_t a, size_t b) const;

  Layout layout_;
  ModelFiles files_;
  uint64_t bytes_ = 0;
  std::vector<File> weight_files_;
  std::vector<Place> places_;  // For each shard.
  std::map<std::string, size_t> shard_named_;
  Metadata metadata_;
  std::vector<std::string> warnings_;
};

// The metadata key under which Unstick's own files list their ties, as JSON.
inline constexpr char kTiesKey[] = "unstick.ties";

}  // namespace unstick

#endif  // UNSTICK_CHECKPOINT_READER_H_
