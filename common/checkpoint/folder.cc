#include "checkpoint/folder.h"

#include <algorithm>
#include <cstdio>
#include <set>

#include "base/file.h"
#include "base/text.h"
#include "checkpoint/json.h"
#include "checkpoint/model_config.h"
#include "checkpoint/safetensors.h"
#include "model/limits.h"
#include "model/names.h"

namespace unstick {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

Names EndingIn(const Names& names, std::string_view ending) {
  Names found;
  for (const std::string& name : names) {
    if (name.ends_with(ending) && !name.starts_with('.')) found.push_back(name);
  }
  return found;
}

bool Has(const Names& sorted, const std::string& name) {
  return std::binary_search(sorted.begin(), sorted.end(), name);
}

absl::StatusOr<std::map<std::string, std::string>> ReadIndex(
    const fs::path& path) {
  ASSIGN_OR_RETURN(const std::string text,
                   ReadWholeFile(path, kMaxModelFileBytes));
  const auto root = ParseJson(text);
  const auto map = root.find("weight_map");
  if (map == root.end() || !map->is_object() || map->empty()) {
    return Invalid("{} is not JSON with a weight_map",
                   path.filename().native());
  }
  std::map<std::string, std::string> index;
  for (const auto& item : map->items()) {
    const std::string file =
        item.value().is_string() ? item.value().get<std::string>() : "";
    if (!IsPrintable(file) || file.empty() ||
        file.find('/') != std::string::npos) {
      return Invalid(
          "the index puts tensor {} in {}, which is not a file of the folder",
          Quoted(item.key()), Quoted(file));
    }
    index[item.key()] = file;
  }
  return index;
}

// With no index, only the names tell that "x-00002-of-00003" is missing.
absl::Status CheckPartsComplete(const Names& files) {
  constexpr std::string_view kExample = "-00001-of-00002.safetensors";
  for (const std::string& name : files) {
    if (name.size() < kExample.size()) continue;
    const std::string stem = name.substr(0, name.size() - kExample.size());
    unsigned part = 0;
    unsigned parts = 0;
    // Five digits cannot overflow.
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion)
    if (std::sscanf(name.c_str() + stem.size(), "-%5u-of-%5u", &part, &parts) !=
        2) {
      continue;
    }
    for (unsigned other : {part - 1, part + 1}) {
      const std::string expected =
          fmt::format("{}-{:05}-of-{:05}.safetensors", stem, other, parts);
      if (other >= 1 && other <= parts && !Has(files, expected)) {
        return Invalid("{} is missing", Quoted(expected));
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Names> FindAdapter(const Names& names) {
  for (const char* model : {kSingleFile, kIndexFile}) {
    if (!Has(names, model)) continue;
    return Invalid(
        "it has both a PEFT adapter's {} and a whole model's {}: remove the "
        "stale one",
        kAdapterConfigFile, model);
  }
  if (Has(names, kAdapterFile)) return Names{kAdapterFile};
  for (const std::string& name : names) {
    if (name.starts_with("adapter_model."))
      RETURN_IF_ERROR(WithContext(Printable(name), RefusePickle(name, "")));
  }
  return Invalid("it has a PEFT adapter's {}, but no {}", kAdapterConfigFile,
                 kAdapterFile);
}

absl::StatusOr<Names> FindWeights(const fs::path& path, const Names& names,
                                  Folder& folder) {
  if (Has(names, kAdapterConfigFile)) return FindAdapter(names);
  Names indexes = EndingIn(names, ".safetensors.index.json");
  if (Has(indexes, kIndexFile)) indexes = {kIndexFile};
  if (indexes.size() > 1) {
    return Invalid("it has several indexes: {}", JoinSome(indexes));
  }
  if (indexes.size() == 1) {
    ASSIGN_OR_RETURN(folder.index, ReadIndex(path / indexes[0]));
    std::set<std::string> files;
    for (const auto& [tensor, file] : folder.index) files.insert(file);
    if (Has(names, kSingleFile) && !files.contains(kSingleFile)) {
      return Invalid(
          "it has both {} and an index of other files: remove the stale one",
          kSingleFile);
    }
    return Names(files.begin(), files.end());
  }
  Names files = EndingIn(names, ".safetensors");
  if (files.size() > 1 && std::erase(files, kSingleFile) > 0) {
    folder.warnings.push_back(
        fmt::format("only {} is read, as transformers does, and not {}",
                    kSingleFile, JoinSome(files)));
    return Names{kSingleFile};
  }
  RETURN_IF_ERROR(CheckPartsComplete(files));
  if (!files.empty()) return files;
  for (const std::string& name : names) {
    if (name == "training_args.bin") continue;
    RETURN_IF_ERROR(WithContext(Printable(name), RefusePickle(name, "")));
  }
  return Invalid("it holds no .safetensors file");
}

}  // namespace

absl::StatusOr<Names> ListDirectory(const fs::path& path) {
  Names names;
  std::error_code error;
  for (fs::directory_iterator entry(path, error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) {
    return Invalid("cannot list {}: {}", path.native(), error.message());
  }
  std::sort(names.begin(), names.end());
  return names;
}

absl::StatusOr<Folder> ReadFolder(const fs::path& path) {
  ASSIGN_OR_RETURN(const Names names, ListDirectory(path));
  Folder folder;
  const absl::StatusOr<Names> weights = FindWeights(path, names, folder);
  RETURN_IF_ERROR(WithContext(path.native(), weights.status()));
  for (const std::string& name : *weights) {
    folder.weight_files.push_back(path / name);
  }
  Names candidates = names;
  std::error_code error;
  for (const std::string& name : names) {
    if (!IsModelFolder(name) || !fs::is_directory(path / name, error)) continue;
    ASSIGN_OR_RETURN(const Names inside, ListDirectory(path / name));
    for (const std::string& inner : inside)
      candidates.push_back(fs::path(name) / inner);
  }
  for (const std::string& name : candidates) {
    if (!IsModelFile(name) || fs::is_directory(path / name, error)) continue;
    ASSIGN_OR_RETURN(folder.files[name],
                     ReadWholeFile(path / name, kMaxModelFileBytes));
  }
  return folder;
}

}  // namespace unstick
