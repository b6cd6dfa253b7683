// `unstick doctor` on checkpoints, with no server.
#include <set>

#include "clients/cli/checkpoint_text.h"
#include "clients/cli/commands.h"
#include "clients/cli/console.h"
#include "clients/cli/stats_json.h"
#include "kernels/cpu/pass.h"
#include "kernels/cpu/simd.h"

namespace unstick::cli {

absl::Status ForecastCheckpoint(const Arguments& arguments) {
  ASSIGN_OR_RETURN(FloatCheckpoint checkpoint,
                   FloatCheckpoint::Open(arguments.checkpoint,
                                         arguments.settings, arguments.ties));
  Progress progress("reading", checkpoint.bytes());
  ASSIGN_OR_RETURN(const Forecast forecast,
                   MakeForecast(checkpoint, arguments.lr, DetailOf(arguments),
                                arguments.worst, progress));
  progress.Erase();
  for (const std::string& text : checkpoint.warnings()) PrintWarning(text);
  return Print(arguments.json ? ForecastJson(forecast)
                              : ForecastText(forecast));
}

absl::Status CompareCheckpoints(const Arguments& arguments) {
  if (!cpu::PassesSelfCheck()) {
    return Internal("the {} kernel fails its self-check on this processor",
                    cpu::SimdTarget());
  }
  Settings settings = arguments.settings;
  settings.mode = settings.mode.value_or(Mode::kNearest);
  ASSIGN_OR_RETURN(
      FloatCheckpoint before,
      FloatCheckpoint::Open(arguments.checkpoint, settings, arguments.ties));
  ASSIGN_OR_RETURN(FloatCheckpoint after,
                   FloatCheckpoint::Open(arguments.later_checkpoint, settings,
                                         arguments.ties));
  const ComparisonOptions options = {.before_step = arguments.before_step,
                                     .after_step = arguments.after_step,
                                     .detail = DetailOf(arguments),
                                     .worst = arguments.worst};
  Progress progress("comparing", after.bytes());
  ASSIGN_OR_RETURN(const Comparison comparison,
                   Compare(before, after, options, progress));
  progress.Erase();

  std::set<std::string> warnings(before.warnings().begin(),
                                 before.warnings().end());
  warnings.insert(after.warnings().begin(), after.warnings().end());
  if (arguments.settings.mode && !comparison.masters) {
    warnings.insert(
        "the weights are 16-bit values already, so --mode shows little");
  }
  for (const std::string& text : warnings) PrintWarning(text);
  return Print(arguments.json ? ComparisonJson(comparison)
                              : ComparisonText(comparison));
}

}  // namespace unstick::cli
