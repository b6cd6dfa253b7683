#include "bridge/sidecar/scale_writer.h"

#include <algorithm>

namespace unstick {

absl::StatusOr<std::unique_ptr<ScaleWriter>> ScaleWriter::Of(
    const Storage& storage, Device& device) {
  if (storage.definition.rounding.format != Format::kFp8) return nullptr;
  constexpr uint64_t kRow = 256;
  constexpr uint64_t kExponents = kGreatestExponent - kLeastExponent + 1;
  auto writer = std::make_unique<ScaleWriter>();
  ASSIGN_OR_RETURN(writer->rows_,
                   device.Allocate(kExponents * kRow * sizeof(float),
                                   Location::kHost, ClientAccess::kReadOnly));
  for (uint64_t i = 0; i < kExponents * kRow; ++i) {
    StoreUnaligned(ScaleBits(kLeastExponent + static_cast<int>(i / kRow)),
                   writer->rows_->host_data() + i * sizeof(float));
  }
  for (const Extent& extent : storage.holding.extents) {
    const Tensor& tensor = storage.definition.manifest.tensors()[extent.tensor];
    if (!tensor.is_scale()) continue;
    const uint64_t count = ElementCount(extent.region);
    const uint64_t row = tensor.exponent.value_or(0) - kLeastExponent;
    for (const Strip& strip : {Strip{0, kRow, count / kRow, kRow},
                               Strip{count / kRow * kRow, count % kRow}}) {
      if (strip.count() == 0) continue;
      writer->fills_.push_back(
          {{.strip = strip,
            .source = writer->rows_->data() + row * kRow * sizeof(float),
            .served_stride = kRow},
           extent.offset + strip.first * sizeof(float)});
    }
  }
  return writer;
}

absl::Status ScaleWriter::Write(Device& device, std::byte* draft) const {
  std::vector<PassJob> jobs;
  jobs.reserve(fills_.size());
  for (const Fill& fill : fills_) {
    jobs.emplace_back(fill.job).served = draft + fill.offset;
  }
  return device.RunPass(jobs, {}).status();
}

}  // namespace unstick
