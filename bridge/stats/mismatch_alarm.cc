#include "bridge/stats/mismatch_alarm.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "figures/mismatch.h"

namespace unstick {
namespace {

// Fewer than this, in the whole streak, are too few to judge by.
constexpr uint64_t kLeastTokens = 500;
// For a run that stays on one version, this many reports stand for a version.
constexpr uint64_t kReportsPerVersion = 4;
// Reports have stopped once this many versions have gone without, and three
// times as many as there used to be between two.
constexpr uint64_t kQuietVersions = 20;
// Rounding alone seldom gives more.
constexpr double kLargestNumericalK3 = 0.01;
// Up to this share of its limit, k3 is no fault however small it used to be.
constexpr double kHarmlessShare = 0.1;
// A run's own level of noise is taken from at least this many.
constexpr uint64_t kFirstVersions = 3;
constexpr uint64_t kFirstTokens = 250;
// A sampled token has a probability, so more than this is no accident.
constexpr uint64_t kOneNonFiniteIn = 10;
// A fault comes and goes if it has begun this often in so many versions.
constexpr uint64_t kLeastBouts = 3;
constexpr uint64_t kBoutVersions = 12;

constexpr std::string_view kSmallCause =
    "A gap of this size usually comes from arithmetic: the two sides use other "
    "kernels, batch shapes or precision for the logits, or route tokens to "
    "other experts. Top-p or top-k on one side alone can also do it.";
constexpr std::string_view kSmallFix =
    "Compute the logits in fp32 on both sides, use batch-invariant kernels or "
    "the fp16 mode, or correct for the gap with importance sampling. If it is "
    "one that you accept, raise the limit.";
constexpr std::string_view kLargeCause =
    "The gap is more than rounding usually explains. The two sides apply "
    "another temperature, top-p or penalty; or the engine computes with "
    "something stale or damaged, such as its weights, its prefix cache or its "
    "rotary tables; or the trainer does not compute with the served bits; or "
    "the tokens are not aligned.";
constexpr std::string_view kLargeFix =
    "Check that both sides take log-probabilities of the same tokens with the "
    "same sampling settings (vLLM leaves the temperature out unless it runs "
    "with --logprobs-mode processed_logprobs), and that dropout is off. Then "
    "flush the engine's caches, or restart it.";
constexpr std::string_view kGrownCause =
    "The two sides agreed better at first, so they have drifted apart. The "
    "engine is older than the version that it is reported with, or the trainer "
    "does not compute with the served bits, as when only the rollouts' weights "
    "are rounded stochastically; or a cache or buffer of the engine's has gone "
    "stale or been damaged.";
constexpr std::string_view kGrownFix =
    "See in `unstick status` that the engine is verified on the current "
    "version, and that the trainer uses `attach`. Then flush the engine's "
    "caches, or restart it. If you changed the sampling on purpose, raise "
    "--alarm-k3-growth.";
constexpr std::string_view kNonFiniteCause =
    "One side's logits overflow, it applies top-p or top-k to the other's "
    "tokens, or padding is reported as tokens. The figures leave them out.";
constexpr std::string_view kNonFiniteFix =
    "Find which side gives them, and mask the padding.";

struct Rule {
  std::string_view name;
  std::string_view flag;
  double (v1::Mismatch::*figure)() const;
  double AlarmLimits::*limit;
  enum : uint8_t { kAbove, kEitherWay, kBelow } side = kAbove;

  bool IsPast(const v1::Mismatch& figures, const AlarmLimits& limits) const {
    const double value = (figures.*figure)();
    if (side == kBelow) return value < limits.*limit;
    return (side == kEitherWay ? std::abs(value) : value) > limits.*limit;
  }
};

constexpr std::array kRules = {
    Rule{"k1", "k1", &v1::Mismatch::k1, &AlarmLimits::k1, Rule::kEitherWay},
    Rule{"k3", "k3", &v1::Mismatch::k3, &AlarmLimits::k3},
    Rule{"the multiplicative error", "multiplicative-error",
         &v1::Mismatch::multiplicative_error,
         &AlarmLimits::multiplicative_error},
    Rule{"the probability gap", "probability-gap",
         &v1::Mismatch::probability_gap, &AlarmLimits::probability_gap},
    Rule{"the effective sample size", "effective-sample-size",
         &v1::Mismatch::effective_sample_size,
         &AlarmLimits::effective_sample_size, Rule::kBelow},
    Rule{"chi-square", "chi-square", &v1::Mismatch::chi_square,
         &AlarmLimits::chi_square},
};

bool AreEnough(const v1::FirstReports& first) {
  return first.versions() >= kFirstVersions &&
         MismatchOf(first.sums()).tokens() >= kFirstTokens;
}

}  // namespace

void AddToFirst(uint64_t version, const v1::MismatchSums& sums,
                v1::FirstReports& first) {
  if (version > first.last_version()) {
    if (AreEnough(first)) return;
    first.set_versions(first.versions() + 1);
    first.set_last_version(version);
  }
  AddBands(sums, *first.mutable_sums());
}

// A figure must be past its limit both with the outliers and without.
MismatchStreak::Finding MismatchStreak::Examine(
    uint64_t version, const v1::MismatchSums& sums) const {
  const v1::Mismatch all = MismatchOf(sums);
  const v1::Mismatch most = MismatchWithoutOutliers(sums);
  Finding finding = {.tokens = most.tokens(), .excesses = {}};
  const uint64_t sent = all.tokens() + all.non_finite();
  if (all.non_finite() * kOneNonFiniteIn > sent) {
    return {.tokens = sent,
            .excesses = fmt::format("for {}, one is NaN or infinite",
                                    Counted(all.non_finite(), "token")),
            .non_finite = all.non_finite()};
  }
  if (finding.tokens == 0) return finding;
  const auto add = [&](const std::string& excess) {
    finding.excesses += (finding.excesses.empty() ? "" : ", ") + excess;
  };
  for (const Rule& rule : kRules) {
    if (!rule.IsPast(all, limits_) || !rule.IsPast(most, limits_)) continue;
    add(fmt::format("{} is {:.4g} (--alarm-{} {:g})", rule.name,
                    (all.*rule.figure)(), rule.flag, limits_.*rule.limit));
  }

  const double k3 = std::min(all.k3(), most.k3());
  if (k3 <= kHarmlessShare * limits_.k3) return finding;
  const v1::FirstReports& first = recent_.first();
  const double usual = MismatchWithoutOutliers(first.sums()).k3();
  finding.has_grown = AreEnough(first) && version > first.last_version() &&
                      k3 > limits_.k3_growth * usual;
  if (finding.has_grown) {
    add(
        fmt::format("k3 has grown to {:.4g} from {:.4g} in the first versions "
                    "(--alarm-k3-growth {:g})",
                    all.k3(), usual, limits_.k3_growth));
  }
  // The arithmetic of fp16 gives a fiftieth of the k3 of bf16.
  if (finding.excesses.empty() && current_.mode() == v1::MODE_FP16) {
    add(fmt::format("k3 is {:.4g} (in fp16, a tenth of --alarm-k3 {:g})",
                    all.k3(), limits_.k3));
  }
  return finding;
}

bool MismatchStreak::Extend(uint64_t version, const v1::MismatchSums& sums) {
  Finding finding = Examine(version, sums);
  if (finding.tokens == 0) return true;
  const bool is_well = finding.excesses.empty();
  if (!is_well && (bouts_ == 0 || last_was_well_)) ++bouts_;
  last_was_well_ = is_well;
  was_well_ |= is_well;
  ++examined_;
  if (!is_well && unwell_++ == 0) last_excesses_ = finding.excesses;
  if (was_well_) return examined_ < kBoutVersions;
  tokens_ += finding.tokens;
  if (versions_++ == 0) {
    newest_ = version;
    figures_ = MismatchOf(sums);
    finding_ = std::move(finding);
  }
  oldest_ = version;
  return !Persists();
}

bool MismatchStreak::Persists() const {
  return versions_ >= limits_.versions && tokens_ >= kLeastTokens;
}

std::optional<std::string> MismatchStreak::InEachReport() const {
  if (was_well_) return std::nullopt;
  uint64_t reports = 0;
  for (int i = recent_.sums_size() - 1; i >= 0; --i, ++reports) {
    if (Examine(newest_, recent_.sums(i)).excesses.empty()) break;
  }
  if (reports / kReportsPerVersion < limits_.versions) return std::nullopt;
  return fmt::format("each of the last {} reports", reports);
}

void MismatchStreak::NoteBouts(v1::GetAlarmsResponse& response) const {
  // Noise on a few tokens passes a limit now and then, but not half the time.
  if (bouts_ < kLeastBouts || 2 * unwell_ < examined_) return;
  v1::Alarm& note = *response.add_notes();
  note.set_kind(v1::ALARM_KIND_POLICY_MISMATCH);
  note.set_run(current_.run());
  note.set_seen(fmt::format(
      "The trainer and the engine disagreed in {} of the last {} versions that "
      "were reported, though not in a row. The last time, {}.",
      unwell_, examined_, last_excesses_));
  note.set_cause(
      "A fault that comes and goes, as when only some of the engines have it, "
      "or only some prompts show it.");
  note.set_fix("See in `unstick stats` which versions have it.");
}

void MismatchStreak::Conclude(v1::GetAlarmsResponse& response) const {
  if (tokens_ < kLeastTokens) return NoteBouts(response);
  std::optional<std::string> shown_in;
  if (!Persists()) {
    shown_in = InEachReport();
  } else if (versions_ == 1) {
    shown_in = "the last version that was reported";
  } else {
    shown_in =
        fmt::format("the last {} versions that were reported", versions_);
  }
  const uint64_t quiet =
      current_.number() - std::min(newest_, current_.number());
  const uint64_t usual =
      (newest_ - oldest_) / std::max<uint64_t>(versions_ - 1, 1);
  const bool stopped = quiet > std::max(kQuietVersions, 3 * usual);
  if (stopped && !shown_in) return;

  v1::Alarm& alarm =
      shown_in && !stopped ? *response.add_alarms() : *response.add_notes();
  alarm.set_kind(v1::ALARM_KIND_POLICY_MISMATCH);
  alarm.set_run(current_.run());
  std::string seen = fmt::format(
      "With version {} on both sides, the trainer and the engine gave "
      "different probabilities to {}: {}. ",
      newest_, Counted(figures_.tokens() + finding_.non_finite, "token"),
      finding_.excesses);
  seen += shown_in ? fmt::format("It shows in {}.", *shown_in)
                   : fmt::format(
                         "It becomes an alarm if it shows in {} in a row, and "
                         "so far has in {}.",
                         Counted(limits_.versions, "version"), versions_);
  if (stopped) {
    seen += fmt::format(
        " The {} versions since have no report at lag 0, so it may be over.",
        quiet);
  }
  alarm.set_seen(seen);
  const bool large = figures_.k3() > kLargestNumericalK3;
  auto [cause, fix] = large ? std::pair(kLargeCause, kLargeFix)
                            : std::pair(kSmallCause, kSmallFix);
  if (finding_.has_grown) {
    cause = kGrownCause;
    fix = kGrownFix;
  }
  if (finding_.non_finite > 0) {
    cause = kNonFiniteCause;
    fix = kNonFiniteFix;
  }
  alarm.set_cause(std::string(cause));
  alarm.set_fix(std::string(fix));
}

}  // namespace unstick
