#include "bridge/engines/api_keys.h"

#include <absl/strings/ascii.h>
#include <unistd.h>
#include <xxhash.h>

#include <filesystem>
#include <span>

#include "base/file.h"
#include "base/text.h"

namespace unstick {
namespace {

absl::StatusOr<std::string> KeyIn(const std::string& path) {
  constexpr uint64_t kLargestKeyFile = 1 << 20;
  ASSIGN_OR_RETURN(std::string key, ReadWholeFile(path, kLargestKeyFile));
  key = key.substr(0, key.find('\n'));
  absl::StripAsciiWhitespace(&key);
  if (!key.empty() && IsPrintable(key)) return key;
  return Invalid("{} holds no key", path);
}

std::filesystem::path CopyOfKey(const Ledger& ledger,
                                const std::string& engine) {
  const XXH128_hash_t hash = XXH3_128bits(engine.data(), engine.size());
  return std::filesystem::absolute(ledger.directory()) /
         fmt::format("engine-{:016x}{:016x}.key", hash.high64, hash.low64);
}

absl::Status WriteKey(const std::string& path, const std::string& key) {
  const std::string partial = path + ".partial";
  unlink(partial.c_str());  // Left by a crash.
  ASSIGN_OR_RETURN(const File file, File::Create(partial, path));
  RETURN_IF_ERROR(file.Write(0, std::as_bytes(std::span(key))));
  RETURN_IF_ERROR(file.Sync());
  if (rename(partial.c_str(), path.c_str()) != 0)
    return SystemError("cannot create", path);
  return SyncFolder(std::filesystem::path(path).parent_path());
}

}  // namespace

absl::Status StoreEngine(Ledger& ledger, v1::EngineSpec spec) {
  const std::string copy = CopyOfKey(ledger, spec.name());
  if (!spec.api_key_file().empty()) {
    // So a caller cannot have any other file's content sent to a server.
    if (spec.api_key().empty()) return Invalid("api_key_file needs api_key");
    if (!spec.api_key_file().starts_with('/') ||
        KeyIn(spec.api_key_file()).value_or("") != spec.api_key()) {
      RETURN_IF_ERROR(WriteKey(copy, spec.api_key()));
      spec.set_api_key_file(copy);
    }
    spec.clear_api_key();
  }
  RETURN_IF_ERROR(ledger.WriteEngine(spec.name(), &spec));
  if (spec.api_key_file() != copy) unlink(copy.c_str());
  return absl::OkStatus();
}

absl::Status EraseEngine(Ledger& ledger, const std::string& name) {
  RETURN_IF_ERROR(ledger.WriteEngine(name, nullptr));
  unlink(CopyOfKey(ledger, name).c_str());
  return absl::OkStatus();
}

absl::Status ReadApiKey(v1::EngineSpec& spec) {
  if (spec.api_key_file().empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(*spec.mutable_api_key(), KeyIn(spec.api_key_file()));
  return absl::OkStatus();
}

}  // namespace unstick
