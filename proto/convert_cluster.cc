#include "proto/convert_cluster.h"

#include <utility>
#include <vector>

#include "model/limits.h"

namespace unstick {

v1::Holding ToProto(const Holding& holding) {
  v1::Holding message;
  for (const Extent& extent : holding.extents) {
    v1::Extent& out = *message.add_extents();
    out.set_tensor(extent.tensor);
    if (extent.tile == kWhole) continue;
    out.set_tile(extent.tile);
    SetRegion(extent.region, *out.mutable_part());
  }
  return message;
}

absl::StatusOr<Holding> FromProto(const v1::Holding& message,
                                  const Manifest& manifest) {
  std::vector<Extent> extents;
  uint64_t bytes = 0;
  for (const v1::Extent& in : message.extents()) {
    if (in.tensor() >= manifest.tensors().size()) {
      return Internal("an extent has no tensor");
    }
    const Tensor& tensor = manifest.tensors()[in.tensor()];
    Shard shard = {tensor.name, tensor.dtype, tensor.shape,
                   RegionOf(in.part(), tensor.shape)};
    RETURN_IF_ERROR(CheckRegion(shard));
    if (ElementCount(shard.region) == 0) return Internal("an extent is empty");
    // Extents that repeat could make the holding's size wrap around.
    bytes += ElementCount(shard.region) * SizeOf(tensor.served_dtype());
    if (bytes > kMaxModelBytes) return Internal("the extents are too large");
    extents.push_back({in.tensor(), std::move(shard.region),
                       in.has_tile() ? in.tile() : kWhole});
  }
  return LayOut(manifest, std::move(extents));
}

std::string Serialized(const Holding& holding) {
  return ToProto(holding).SerializeAsString();
}

absl::StatusOr<Holding> ParseHolding(const std::string& bytes,
                                     const Manifest& manifest) {
  v1::Holding message;
  if (!message.ParseFromString(bytes)) return Internal("a holding is damaged");
  return FromProto(message, manifest);
}

}  // namespace unstick
