// What `unstick doctor` says of checkpoints, for people.
#ifndef UNSTICK_CLIENTS_CLI_CHECKPOINT_TEXT_H_
#define UNSTICK_CLIENTS_CLI_CHECKPOINT_TEXT_H_

#include <string>

#include "clients/cli/comparison.h"
#include "clients/cli/forecast.h"

namespace unstick::cli {

std::string ForecastText(const Forecast& forecast);
std::string ComparisonText(const Comparison& comparison);

}  // namespace unstick::cli

#endif  // UNSTICK_CLIENTS_CLI_CHECKPOINT_TEXT_H_
