// A safetensors file or Hugging Face folder, read piece by piece.
#ifndef UNSTICK_CHECKPOINT_READER_H_
#define UNSTICK_CHECKPOINT_READER_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/status.h"
#include "checkpoint/record.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/widen.h"
#include "model/definition.h"
#include "model/layout.h"
#include "model/saved_model.h"

namespace unstick {

class Checkpoint {
 public:
  enum class Record : uint8_t { kFollow, kIgnore };

  // `ties` adds to those that the checkpoint itself records.
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& path,
                                         std::vector<Tie> ties = {},
                                         Record use = Record::kFollow);

  // Each tensor, whole. With a record they are those of the run that saved it.
  const Layout& layout() const { return layout_; }
  // From those to the checkpoint's own. Nothing, if it does not say.
  const std::optional<CheckpointLayout>& saved_as() const { return saved_as_; }
  const std::optional<RoundingRecord>& record() const { return record_; }
  bool is_folder() const { return is_folder_; }
  const ModelFiles& files() const { return files_; }
  uint64_t bytes() const { return bytes_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  // Whether it has e4m3 weights with a scale for each block.
  bool IsBlockFp8() const;
  // From now on, those and its 16-bit tensors are fp32 ones, and the scales are
  // gone. It must have no record.
  absl::Status WidenToMasters();
  bool is_widened() const { return is_widened_; }
  // What the file has for a shard.
  Dtype StoredDtype(const Shard& shard) const;

  // Whether replacing `path` would destroy some of this checkpoint.
  bool IsStoredAt(const std::filesystem::path& path) const;

  // Fails if the file has been written to since Open. For one thread at a time.
  absl::Status Read(size_t shard, FlatRange part, std::byte* to) const;

 private:
  using Index = std::map<std::string, std::string>;

  struct Stored {
    Shard tensor;
    size_t file;
    uint64_t offset;
  };

  // The last matrix that was read from a transposed tensor, turned back.
  struct Matrix {
    const Stored* of = nullptr;
    uint64_t number = 0;
    std::vector<std::byte> bytes = {};
  };

  absl::Status AddFile(const std::filesystem::path& path, const Index& index);
  absl::Status CheckIndex(const Index& index) const;
  absl::Status FollowRecord(const RoundingRecord& record);
  absl::Status UndoLayout(const CheckpointLayout& layout);
  absl::Status CheckSamples(const RoundingRecord& record);
  absl::Status ReadStored(const Stored& stored, FlatRange part,
                          std::byte* to) const;
  absl::Status ReadTransposed(const Stored& stored, FlatRange part,
                              std::byte* to) const;
  const Stored* ScaleOf(const Shard& weight) const;
  absl::Status ReadWidened(const Stored& stored, uint64_t first,
                           std::span<float> to) const;
  void AddRecordedTies();
  absl::Status AddTiedHead();
  absl::StatusOr<bool> AreEqual(size_t a, size_t b) const;

  Layout layout_;
  ModelFiles files_;
  uint64_t bytes_ = 0;
  std::vector<File> weight_files_;
  std::vector<Stored> stored_;
  std::map<std::string, size_t> stored_named_;
  std::optional<CheckpointLayout> saved_as_;
  std::optional<RoundingRecord> record_;
  bool is_folder_ = false;
  bool is_widened_ = false;
  ScaleBlock block_;
  SavedModel undone_;  // Of the shards that are not stored as they are.
  mutable Matrix matrix_;
  Metadata metadata_;
  std::vector<std::string> warnings_;
};

// The metadata key under which Unstick's own files list their ties, as JSON.
inline constexpr char kTiesKey[] = "unstick.ties";

}  // namespace unstick

#endif  // UNSTICK_CHECKPOINT_READER_H_
