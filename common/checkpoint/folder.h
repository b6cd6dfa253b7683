// Finds the files of a Hugging Face folder.
#ifndef UNSTICK_CHECKPOINT_FOLDER_H_
#define UNSTICK_CHECKPOINT_FOLDER_H_

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/status.h"
#include "model/definition.h"

namespace unstick {

inline constexpr char kSingleFile[] = "model.safetensors";
inline constexpr char kIndexFile[] = "model.safetensors.index.json";
inline constexpr char kAdapterFile[] = "adapter_model.safetensors";

struct Folder {
  std::vector<std::filesystem::path> weight_files;
  // The index's file for each tensor. Empty if there is no index.
  std::map<std::string, std::string> index;
  ModelFiles files;
  std::vector<std::string> warnings;
};

// Refuses a folder whose weights are missing, incomplete or ambiguous.
absl::StatusOr<Folder> ReadFolder(const std::filesystem::path& path);

// The sorted names in a directory.
absl::StatusOr<std::vector<std::string>> ListDirectory(
    const std::filesystem::path& path);

}  // namespace unstick

#endif  // UNSTICK_CHECKPOINT_FOLDER_H_
