// What bf16 and fp8 would do with a checkpoint's updates at one learning rate.
#ifndef UNSTICK_CLIENTS_CLI_FORECAST_H_
#define UNSTICK_CLIENTS_CLI_FORECAST_H_

#include <cstddef>
#include <string>
#include <vector>

#include "clients/cli/console.h"
#include "clients/cli/float_checkpoint.h"
#include "figures/small_update.h"

namespace unstick::cli {

struct Forecast {
  struct Part {
    std::string name;
    UpdateOutlook outlook;
  };

  double lr = 0;
  v1::Detail detail = v1::DETAIL_UNSPECIFIED;
  UpdateOutlook model;
  UpdateOutlook fp8;           // Of the tensors that an engine would hold so.
  bool starts_in_fp8 = false;  // They are stored so, or lie on that grid.
  std::vector<Part> parts;  // Layers in their order, or the most stuck first.
  std::vector<std::string> left_out;
};

// `worst` limits the tensors. 0 means all.
absl::StatusOr<Forecast> MakeForecast(FloatCheckpoint& checkpoint, double lr,
                                      v1::Detail detail, size_t worst,
                                      Progress& progress);

}  // namespace unstick::cli

#endif  // UNSTICK_CLIENTS_CLI_FORECAST_H_
