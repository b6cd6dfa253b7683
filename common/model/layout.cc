#include "model/layout.h"

#include <absl/container/flat_hash_set.h>

#include "base/text.h"
#include "kernels/core/rounding.h"
#include "model/geometry.h"
#include "model/limits.h"
#include "model/names.h"
#include "model/work_limits.h"

namespace unstick {
namespace {

bool Fits(uint64_t offset, uint64_t extent, uint64_t size) {
  return offset <= size && extent <= size - offset;
}

absl::Status CheckTensorName(std::string_view name) {
  RETURN_IF_ERROR(CheckName("tensor name", name));
  const std::string canonical = WithoutWrappers(name);
  // The second is the header's own key in a safetensors file.
  if (canonical.empty() || canonical == "__metadata__") {
    return Invalid("{} cannot be the name of a tensor", Quoted(name));
  }
  return absl::OkStatus();
}

uint64_t CountStrips(const Shard& shard) {
  if (shard.shape.size() <= 2) return 1;
  return CountOverlaps(shard.shape, shard.region, shard.region);
}

absl::Status CheckTies(std::span<const Tie> ties) {
  uint64_t names = 0;
  for (const Tie& tie : ties) names += tie.size();
  RETURN_IF_ERROR(CheckCount(names, "tied names", kMaxTiedNames));
  for (const Tie& tie : ties) {
    if (tie.size() < 2) return Invalid("a tie needs two or more names");
    for (const std::string& name : tie) RETURN_IF_ERROR(CheckTensorName(name));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckRegion(const Shard& shard) {
  if (const auto* range = std::get_if<FlatRange>(&shard.region)) {
    if (Fits(range->start, range->count, ElementCount(shard.shape))) {
      return absl::OkStatus();
    }
    return Invalid("tensor {}: {} from index {} do not fit its shape {}",
                   Quoted(shard.name), Counted(range->count, "element"),
                   range->start, FormatShape(shard.shape));
  }
  const Box& box = std::get<Box>(shard.region);
  const size_t rank = shard.shape.size();
  bool fits = box.offset.size() == rank && box.extent.size() == rank;
  for (size_t d = 0; fits && d < rank; ++d) {
    fits = Fits(box.offset[d], box.extent[d], shard.shape[d]);
  }
  if (fits) return absl::OkStatus();
  RETURN_IF_ERROR(CheckCount(std::max(box.offset.size(), box.extent.size()),
                             "dimensions of a box", kMaxDimensions));
  return Invalid("tensor {}: a box of {} at {} does not fit its shape {}",
                 Quoted(shard.name), FormatShape(box.extent),
                 FormatShape(box.offset), FormatShape(shard.shape));
}

absl::Status CheckShape(std::string_view name, const Shape& shape) {
  if (shape.size() > kMaxDimensions) {
    return Invalid("tensor {} has {} dimensions, above the limit of {}",
                   Quoted(name), shape.size(), kMaxDimensions);
  }
  uint64_t room = kMaxTensorElements;
  for (uint64_t extent : shape) {
    if (extent > room) {
      return Invalid("tensor {} has shape {}, above the limit of 2^48 elements",
                     Quoted(name), FormatShape(shape));
    }
    if (extent > 0) room /= extent;
  }
  return absl::OkStatus();
}

absl::Status CheckLayout(const Layout& layout) {
  RETURN_IF_ERROR(CheckCount(layout.shards.size(), "shards of one rank",
                             kMaxShardsPerRank));
  uint64_t bytes = 0;
  uint64_t strips = 0;
  for (const Shard& shard : layout.shards) {
    RETURN_IF_ERROR(CheckTensorName(shard.name));
    RETURN_IF_ERROR(CheckShape(shard.name, shard.shape));
    RETURN_IF_ERROR(CheckRegion(shard));
    bytes += ElementCount(shard.region) * SizeOf(shard.dtype);
    if (bytes > kMaxModelBytes) {
      return Invalid("the shards are above the limit of {}",
                     FormatBytes(kMaxModelBytes));
    }
    strips += CountStrips(shard);
    if (strips > kMaxStripsPerRank) {
      return Invalid(
          "the shards up to tensor {} fall into {} strips, above the limit of "
          "{}: cut along fewer dimensions",
          Quoted(shard.name), strips, kMaxStripsPerRank);
    }
  }
  if (!layout.exponents.empty() &&
      layout.exponents.size() != layout.shards.size()) {
    return Invalid("there are {} exponents for {} shards",
                   layout.exponents.size(), layout.shards.size());
  }
  return CheckTies(layout.ties);
}

absl::Status CheckTensors(std::span<const Tensor> tensors) {
  absl::flat_hash_set<std::string_view> names;
  uint64_t name_bytes = 0;
  const auto add = [&](const std::string& name) -> absl::Status {
    RETURN_IF_ERROR(CheckTensorName(name));
    if (!names.insert(name).second) {
      return Invalid("two tensors are named {}", Quoted(name));
    }
    name_bytes += name.size();
    RETURN_IF_ERROR(CheckCount(names.size(), "tensors and aliases", kMaxNames));
    return CheckCount(name_bytes, "bytes of names", kMaxBytesOfNames);
  };
  uint64_t bytes = 0;
  for (const Tensor& tensor : tensors) {
    RETURN_IF_ERROR(add(tensor.name));
    for (const std::string& alias : tensor.aliases) RETURN_IF_ERROR(add(alias));
    RETURN_IF_ERROR(CheckShape(tensor.name, tensor.shape));
    if ((tensor.rounded || tensor.exponent) &&
        tensor.dtype != Dtype::kFloat32) {
      return Invalid("tensor {} is rounded, but is not float32",
                     Quoted(tensor.name));
    }
    if (const int exponent = tensor.exponent.value_or(0);
        exponent < kLeastExponent || exponent > kGreatestExponent) {
      return Invalid("tensor {} has the exponent {}, but fp8 takes {} to {}",
                     Quoted(tensor.name), exponent, kLeastExponent,
                     kGreatestExponent);
    }
    bytes += tensor.served_bytes();
    if (bytes > kMaxModelBytes) {
      return Invalid("the model is above the limit of {}",
                     FormatBytes(kMaxModelBytes));
    }
  }
  return absl::OkStatus();
}

std::string FormatType(Dtype dtype, const Shape& shape) {
  return fmt::format("{} {}", DtypeName(dtype), FormatShape(shape));
}

std::vector<StreamEntry> StreamOf(const Layout& layout) {
  std::vector<StreamEntry> entries;
  entries.reserve(layout.shards.size());
  uint64_t end = 0;
  for (const Shard& shard : layout.shards) {
    const uint64_t count = ElementCount(shard.region);
    const uint64_t size = SizeOf(shard.dtype);
    const uint64_t first =
        count == 0 ? 0 : Strips(shard.shape, shard.region, {0, 1})[0].first;
    entries.push_back({AlignedStart(end, first, size), count, size});
    end = entries.back().end();
  }
  return entries;
}

}  // namespace unstick
