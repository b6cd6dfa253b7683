// The header of a safetensors file: 8 bytes of length, then JSON, then data.
#ifndef UNSTICK_CHECKPOINT_SAFETENSORS_H_
#define UNSTICK_CHECKPOINT_SAFETENSORS_H_

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "base/status.h"
#include "kernels/core/dtype.h"
#include "kernels/core/region.h"

namespace unstick {

struct StoredTensor {
  std::string name;
  Dtype dtype = Dtype::kFloat32;
  Shape shape;
  uint64_t offset = 0;  // From the start of the data.

  uint64_t bytes() const { return ElementCount(shape) * SizeOf(dtype); }
};

using Metadata = std::map<std::string, std::string>;

struct SafetensorsHeader {
  std::vector<StoredTensor> tensors;  // In the order of their data.
  Metadata metadata;
  uint64_t data_start = 0;
};

// The tensors must account for exactly `data_size` bytes.
absl::StatusOr<SafetensorsHeader> ParseHeader(std::string_view text,
                                              uint64_t data_size);
absl::StatusOr<SafetensorsHeader> ReadHeader(const File& file);

// All that precedes the data, padded so that the data is aligned.
std::string SerializeHeader(std::span<const StoredTensor> tensors,
                            const Metadata& metadata);

// Why a file with this name, or these first bytes, is not read. Otherwise OK.
absl::Status RefusePickle(std::string_view name, std::string_view first_bytes);

}  // namespace unstick

#endif  // UNSTICK_CHECKPOINT_SAFETENSORS_H_
