// An output that appears whole or not at all: it is written under a hidden
// name beside its place, and renamed at the end.
#ifndef UNSTICK_CHECKPOINT_STAGED_OUTPUT_H_
#define UNSTICK_CHECKPOINT_STAGED_OUTPUT_H_

#include <filesystem>
#include <memory>

#include "base/status.h"

namespace unstick {

class StagedOutput {
 public:
  static absl::StatusOr<std::unique_ptr<StagedOutput>> Create(
      const std::filesystem::path& destination);

  StagedOutput(const StagedOutput&) = delete;
  StagedOutput& operator=(const StagedOutput&) = delete;
  ~StagedOutput();

  // Where to create the file or folder.
  std::filesystem::path path() const { return staging_ / "new"; }

  // Replaces whatever is at the destination.
  absl::Status Commit();

  // Removes all unfinished outputs, for a process that is about to exit on a
  // signal. Later calls on any output block.
  static void AbandonAll();

 private:
  StagedOutput() = default;

  std::filesystem::path destination_;
  std::filesystem::path staging_;
};

}  // namespace unstick

#endif  // UNSTICK_CHECKPOINT_STAGED_OUTPUT_H_
