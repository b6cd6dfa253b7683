#include "clients/cli/forecast.h"

#include <algorithm>
#include <utility>

#include "model/fp8.h"

namespace unstick::cli {
namespace {

absl::Status Count(FloatCheckpoint& checkpoint, size_t position,
                   Magnitudes& magnitudes, Progress& progress) {
  const Tensor& tensor = checkpoint.manifest().tensors()[position];
  const uint64_t count = ElementCount(tensor.shape);
  std::vector<float> weights;
  for (uint64_t at = 0; at < count; at += weights.size()) {
    weights.resize(std::min(FloatCheckpoint::kChunk, count - at));
    RETURN_IF_ERROR(checkpoint.Read(position, at, weights));
    magnitudes.Add(weights);
    progress.Advance(weights.size() * SizeOf(tensor.dtype));
  }
  return absl::OkStatus();
}

std::pair<double, double> Badness(const UpdateOutlook& outlook) {
  return {outlook.stuck.value_or(-1),
          outlook.median ? outlook.median->steps : 0};
}

}  // namespace

absl::StatusOr<Forecast> MakeForecast(FloatCheckpoint& checkpoint, double lr,
                                      v1::Detail detail, size_t worst,
                                      Progress& progress) {
  Forecast forecast;
  forecast.lr = lr;
  forecast.detail = detail;
  forecast.left_out = checkpoint.LeftOut();
  Magnitudes model;
  Fp8Magnitudes in_fp8;
  const std::vector<Tensor>& tensors = checkpoint.manifest().tensors();
  const auto is_stored_so = [](const Tensor& tensor) {
    return tensor.rounded && tensor.dtype == Dtype::kFloat8E4m3fn;
  };
  const bool stored_in_fp8 = std::ranges::any_of(tensors, is_stored_so);
  for (const Group& group : checkpoint.Groups(detail)) {
    Magnitudes magnitudes;
    for (size_t position : group.tensors) {
      const Tensor& tensor = tensors[position];
      Magnitudes own;
      RETURN_IF_ERROR(Count(checkpoint, position, own, progress));
      magnitudes.Add(own);
      if (stored_in_fp8 ? is_stored_so(tensor)
                        : IsQuantized(tensor.name, tensor.shape.size(),
                                      !tensor.aliases.empty(), {})) {
        in_fp8.AddTensor(own);
      }
    }
    model.Add(magnitudes);
    if (detail == v1::DETAIL_UNSPECIFIED) continue;
    forecast.parts.push_back({group.name, magnitudes.Outlook(lr)});
  }
  forecast.model = model.Outlook(lr);
  forecast.fp8 = in_fp8.Outlook(lr);
  forecast.starts_in_fp8 = stored_in_fp8 || in_fp8.AreOnGrid();
  if (forecast.model.weights == 0) {
    return Invalid("every weight of the checkpoint is a NaN or an infinity");
  }
  if (detail == v1::DETAIL_TENSORS) {
    std::vector<Forecast::Part>& parts = forecast.parts;
    std::stable_sort(parts.begin(), parts.end(), [](auto& a, auto& b) {
      return Badness(a.outlook) > Badness(b.outlook);
    });
    if (worst > 0 && worst < parts.size()) parts.resize(worst);
  }
  return forecast;
}

}  // namespace unstick::cli
