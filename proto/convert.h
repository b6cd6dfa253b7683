// Between the API's messages and the types of model/. Whatever comes in is
// checked here.
#ifndef UNSTICK_PROTO_CONVERT_H_
#define UNSTICK_PROTO_CONVERT_H_

#include <string>
#include <vector>

#include "base/status.h"
#include "kernels/core/stream.h"
#include "model/definition.h"
#include "model/layout.h"
#include "model/verdict.h"
#include "unstick/v1/weights.pb.h"

namespace unstick {

// Neither checks that the region fits.
void SetRegion(const Region& region, v1::Shard& message);
Region RegionOf(const v1::Shard& message, const Shape& shape);

v1::Layout ToProto(const Layout& layout);
absl::StatusOr<Layout> FromProto(const v1::Layout& message);

// SavedModel::Of checks it.
CheckpointLayout FromProto(const v1::CheckpointLayout& message);

// The checkpoint layout goes with the files.
v1::Definition ToProto(const Definition& definition, bool with_files = true);
absl::StatusOr<Definition> FromProto(const v1::Definition& message);

void SetSettings(const Settings& settings, v1::Join& join);
absl::StatusOr<Settings> SettingsOf(const v1::Join& join);

// What a version's record says of the weights themselves, without `changed`.
v1::Version RecordOf(const Definition& definition, uint64_t step,
                     const Accepted& accepted);

v1::Piece ToProto(const Piece& piece);
Piece FromProto(const v1::Piece& message);

v1::Failure ToProto(const absl::Status& status);
absl::Status FromProto(const v1::Failure& message);

// Digests and tallies travel as the bytes that they have in memory.
template <typename T>
std::string ToBytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()),
          values.size() * sizeof(T)};
}

template <typename T>
absl::StatusOr<std::vector<T>> FromBytes(const std::string& bytes, size_t count,
                                         const char* what) {
  if (bytes.size() != count * sizeof(T)) {
    return Invalid("{} bytes of {} do not fit {} of them", bytes.size(), what,
                   count);
  }
  std::vector<T> values(count);
  bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size());
  return values;
}

// "shared", "read-back" and so on.
const char* FormatName(const v1::Version& version);
const char* TransportName(v1::Transport transport);
const char* VerificationName(v1::Verification verification);

}  // namespace unstick

#endif  // UNSTICK_PROTO_CONVERT_H_
