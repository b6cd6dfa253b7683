#include "clients/cli/forecast.h"

#include <algorithm>
#include <utility>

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
  for (const Group& group : checkpoint.Groups(detail)) {
    Magnitudes magnitudes;
    for (size_t tensor : group.tensors) {
      RETURN_IF_ERROR(Count(checkpoint, tensor, magnitudes, progress));
    }
    model.Add(magnitudes);
    if (detail == v1::DETAIL_UNSPECIFIED) continue;
    forecast.parts.push_back({group.name, magnitudes.Outlook(lr)});
  }
  forecast.model = model.Outlook(lr);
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
