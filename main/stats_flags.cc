#include "main/stats_flags.h"

#include <absl/strings/numbers.h>
#include <fmt/core.h>

#include <string>

#include "main/flag_types.h"

namespace unstick {
namespace {

constexpr char kGroup[] = "Statistics and alarms";

std::string CheckLimit(const std::string& text) {
  double value = 0;
  if (absl::SimpleAtod(text, &value) && value >= 0) return "";
  return "must be a number from 0 up";
}

}  // namespace

std::vector<CLI::Option*> AddStatsFlags(CLI::App& command,
                                        StatsSettings& settings) {
  const auto add = [&](const char* name, auto& value, const char* help) {
    return command
        .add_option(name, value, fmt::format("{} (default: {})", help, value))
        ->group(kGroup);
  };
  const auto count = [&](const char* name, uint64_t& value, const char* help) {
    return add(name, value, help)->transform(Whole(1))->type_name("N");
  };
  const auto limit = [&](const char* name, double& value, const char* help) {
    return add(name, value, help)->check(CheckLimit)->type_name("X");
  };
  AlarmLimits& limits = settings.limits;
  std::vector<CLI::Option*> flags = {
      command
          .add_option_function<uint64_t>(
              "--sample-every",
              [&](uint64_t every) { settings.sample_every = every; },
              "Estimate from one weight in N; 1 is all and 0 none (default: by "
              "the model's size)")
          ->transform(Whole())
          ->type_name("N")
          ->group(kGroup),
      count("--alarm-versions", limits.versions,
            "For how many versions a sign must last")
          ->check(CLI::Range(1, 1000).description("")),
      limit("--alarm-delivered", limits.delivered,
            "The least share of the update that must be delivered"),
      count("--alarm-lag-versions", limits.lag_versions,
            "The most versions that a subscriber may be behind"),
      limit("--alarm-lag-seconds", limits.lag_seconds,
            "The longest that it may be behind"),
      limit("--alarm-silent-seconds", limits.silent_seconds,
            "The longest that it may send no heartbeat"),
      limit("--alarm-forget-seconds", limits.forget_seconds,
            "For how long a vanished subscriber or sidecar is missed"),
      limit("--alarm-k1", limits.k1, "The largest magnitude of k1"),
      limit("--alarm-k3", limits.k3, "The largest k3"),
      limit("--alarm-k3-growth", limits.k3_growth,
            "The largest k3, as a multiple of the run's first"),
      limit("--alarm-multiplicative-error", limits.multiplicative_error,
            "The largest multiplicative error"),
      limit("--alarm-probability-gap", limits.probability_gap,
            "The largest probability gap"),
      limit("--alarm-effective-sample-size", limits.effective_sample_size,
            "The least effective sample size"),
      limit("--alarm-chi-square", limits.chi_square, "The largest chi-square")};
  // A member has no say in them.
  if (CLI::Option* join = command.get_option_no_throw("--join")) {
    for (CLI::Option* flag : flags) flag->excludes(join);
  }
  return flags;
}

}  // namespace unstick
