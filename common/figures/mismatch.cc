#include "figures/mismatch.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <span>

#include "base/text.h"

namespace unstick {
namespace {

// The square of such an exponential is still a double, and so is any sum.
constexpr double kLargestExponent = 300;
// Engines write such as -9999 in place of minus infinity, which JSON lacks.
constexpr float kLeastStandIn = 1000;
constexpr double kChiSquareClamp = 20;
constexpr double kLargestWeight = 2;
constexpr uint64_t kTokensPerOutlier = 10'000;

constexpr int kBands = 5;
constexpr int kLowestGapBinade = -20;
constexpr int kGapBinades = 30;
constexpr int kPartsPerBinade = 16;
constexpr int kLastBucket = kGapBinades * kPartsPerBinade + 1;

// Sorts after every lag.
constexpr int64_t kUnknownLag = std::numeric_limits<int64_t>::max();

int64_t LagOf(const v1::MismatchSums& sums) {
  return sums.has_lag() ? sums.lag() : kUnknownLag;
}

int64_t LagBetween(uint64_t trainer, uint64_t rollout) {
  if (rollout == 0) return kUnknownLag;
  const auto capped = [](uint64_t lag) {
    return static_cast<int64_t>(std::min<uint64_t>(lag, kLargestLag));
  };
  return trainer >= rollout ? capped(trainer - rollout)
                            : -capped(rollout - trainer);
}

double Exponent(double x) {
  return std::clamp(x, -kLargestExponent, kLargestExponent);
}

int BandOf(double gap) {
  return gap < 1 ? 0 : std::min(std::ilogb(gap) + 1, kBands - 1);
}

int BucketOf(double gap) {
  if (gap == 0) return 0;
  int exponent = 0;
  const double fraction = 2 * std::frexp(gap, &exponent) - 1;
  const int binade = exponent - 1 - kLowestGapBinade;
  const int part = static_cast<int>(fraction * kPartsPerBinade);
  return std::clamp(1 + binade * kPartsPerBinade + part, 0, kLastBucket);
}

// For any bucket but the first.
double StartOf(int bucket) {
  const double part = (bucket - 1) % kPartsPerBinade;
  return std::ldexp(1 + part / kPartsPerBinade,
                    kLowestGapBinade + (bucket - 1) / kPartsPerBinade);
}

template <typename Entry>
Entry& At(google::protobuf::RepeatedPtrField<Entry>& list, int index) {
  while (list.size() <= index) list.Add();
  return list[index];
}

uint64_t& At(google::protobuf::RepeatedField<uint64_t>& list, int index) {
  if (list.size() <= index) list.Resize(index + 1, 0);
  return list[index];
}

void Add(const v1::TokenSums& from, v1::TokenSums& to) {
  to.set_tokens(to.tokens() + from.tokens());
  to.set_k1(to.k1() + from.k1());
  to.set_k3(to.k3() + from.k3());
  to.set_multiplicative_excess(to.multiplicative_excess() +
                               from.multiplicative_excess());
  to.set_probability_gap(to.probability_gap() + from.probability_gap());
  to.set_weight(to.weight() + from.weight());
  to.set_weight_squared(to.weight_squared() + from.weight_squared());
  to.set_chi_square(to.chi_square() + from.chi_square());
  to.set_gap(to.gap() + from.gap());
}

void Add(const v1::SequenceSums& from, v1::SequenceSums& to) {
  to.set_sequences(to.sequences() + from.sequences());
  to.set_log_ratio(to.log_ratio() + from.log_ratio());
  to.set_log_ratio_squared(to.log_ratio_squared() + from.log_ratio_squared());
}

void Add(uint64_t from, uint64_t& to) { to += from; }

template <typename List>
void AddEach(const List& from, List& to) {
  for (int i = 0; i < from.size(); ++i) Add(from[i], At(to, i));
}

void Add(const v1::MismatchSums& from, v1::MismatchSums& to) {
  to.set_reports(to.reports() + from.reports());
  to.set_non_finite(to.non_finite() + from.non_finite());
  if (to.temperature() != from.temperature()) to.set_temperature(0);
  to.set_gap_max(std::max(to.gap_max(), from.gap_max()));
  AddEach(from.bands(), *to.mutable_bands());
  AddEach(from.gap_histogram(), *to.mutable_gap_histogram());
  AddEach(from.by_length(), *to.mutable_by_length());
}

void SetToToken(double trainer, double rollout, v1::TokenSums& token) {
  const double d = trainer - rollout;
  const double weight = std::min(std::exp(Exponent(d)), kLargestWeight);
  token.set_tokens(1);
  token.set_k1(-d);
  token.set_k3(std::expm1(Exponent(d)) - d);
  token.set_multiplicative_excess(std::expm1(Exponent(std::abs(d))));
  token.set_probability_gap(
      std::abs(std::exp(Exponent(trainer)) - std::exp(Exponent(rollout))));
  token.set_weight(weight);
  token.set_weight_squared(weight * weight);
  token.set_chi_square(
      std::expm1(2 * std::clamp(d, -kChiSquareClamp, kChiSquareClamp)));
  token.set_gap(std::abs(d));
}

bool IsUsable(float log_probability) {
  return std::abs(log_probability) < kLeastStandIn;  // False of a NaN.
}

void AddSequence(std::span<const float> trainer, std::span<const float> rollout,
                 v1::MismatchSums& sums) {
  v1::TokenSums token;
  uint64_t length = 0;
  double log_ratio = 0;
  for (size_t i = 0; i < trainer.size(); ++i) {
    if (!IsUsable(trainer[i]) || !IsUsable(rollout[i])) continue;
    SetToToken(trainer[i], rollout[i], token);
    Add(token, At(*sums.mutable_bands(), BandOf(token.gap())));
    ++At(*sums.mutable_gap_histogram(), BucketOf(token.gap()));
    sums.set_gap_max(std::max(sums.gap_max(), token.gap()));
    ++length;
    log_ratio -= token.k1();
  }
  sums.set_non_finite(sums.non_finite() + trainer.size() - length);
  if (length == 0) return;
  v1::SequenceSums sequence;
  sequence.set_sequences(1);
  sequence.set_log_ratio(log_ratio);
  sequence.set_log_ratio_squared(log_ratio * log_ratio);
  Add(sequence, At(*sums.mutable_by_length(), 63 - std::countl_zero(length)));
}

absl::Status CheckVersions(const v1::ReportMismatchRequest& report,
                           uint64_t current) {
  if (report.trainer_version() == 0) {
    return Invalid("the trainer's version must be 1 or more");
  }
  const auto missing = [&](std::string_view whose, uint64_t version) {
    return NotFound("the {} version {} does not exist: the run has {}", whose,
                    version, Counted(current, "version"));
  };
  if (report.trainer_version() > current) {
    return missing("trainer's", report.trainer_version());
  }
  for (const uint64_t version : report.rollout_versions()) {
    if (version > current) return missing("rollout's", version);
  }
  return absl::OkStatus();
}

absl::Status Check(const v1::ReportMismatchRequest& report, uint64_t current) {
  if (!std::isfinite(report.temperature()) || report.temperature() <= 0) {
    return Invalid(
        "the temperature must be above 0, not {}: give the one at which the "
        "log-probabilities were taken, which for greedy decoding is usually 1",
        report.temperature());
  }
  if (report.trainer_log_probs_size() != report.rollout_log_probs_size()) {
    return Invalid(
        "there are {} log-probabilities of the trainer, but {} of the rollout",
        report.trainer_log_probs_size(), report.rollout_log_probs_size());
  }
  const uint64_t tokens = std::accumulate(report.lengths().begin(),
                                          report.lengths().end(), uint64_t{0});
  if (tokens != static_cast<uint64_t>(report.trainer_log_probs_size())) {
    return Invalid(
        "the sequences' lengths add up to {}, but each side has {} "
        "log-probabilities",
        tokens, report.trainer_log_probs_size());
  }
  if (report.rollout_versions_size() != 1 &&
      report.rollout_versions_size() != report.lengths_size()) {
    return Invalid(
        "there are {} rollout versions for {}: give one for all, or one for "
        "each",
        report.rollout_versions_size(),
        Counted(report.lengths_size(), "sequence"));
  }
  return CheckVersions(report, current);
}

// Of the first `bands`.
v1::Mismatch MeansOf(const v1::MismatchSums& sums, int bands) {
  v1::TokenSums total;
  for (int i = 0; i < bands; ++i) Add(sums.bands(i), total);
  v1::Mismatch figures;
  figures.set_tokens(total.tokens());
  if (total.tokens() == 0) return figures;
  const auto n = static_cast<double>(total.tokens());
  figures.set_k1(total.k1() / n);
  figures.set_k3(total.k3() / n);
  figures.set_multiplicative_error(1 + total.multiplicative_excess() / n);
  figures.set_probability_gap(total.probability_gap() / n);
  figures.set_effective_sample_size(total.weight() * total.weight() /
                                    (n * total.weight_squared()));
  figures.set_chi_square(total.chi_square() / n);
  figures.set_log_probability_gap_mean(total.gap() / n);
  return figures;
}

// The gap that 99 in 100 tokens do not exceed. Those in one bucket are taken to
// be evenly spread.
double Percentile99(const v1::MismatchSums& sums, uint64_t tokens) {
  uint64_t above = tokens / 100;
  if (above == 0) return sums.gap_max();
  for (int bucket = sums.gap_histogram_size() - 1; bucket > 0; --bucket) {
    const uint64_t count = sums.gap_histogram(bucket);
    if (above >= count) {
      above -= count;
      continue;
    }
    const double start = StartOf(bucket);
    const bool top = bucket == sums.gap_histogram_size() - 1;
    const double end = top ? sums.gap_max() : StartOf(bucket + 1);
    return end - (end - start) * (static_cast<double>(above) + 0.5) /
                     static_cast<double>(count);
  }
  return 0;
}

}  // namespace

absl::StatusOr<v1::MismatchRecord> SumsOf(
    const v1::ReportMismatchRequest& report, uint64_t current) {
  RETURN_IF_ERROR(Check(report, current));
  std::map<int64_t, v1::MismatchSums> by_lag;
  const float* trainer = report.trainer_log_probs().data();
  const float* rollout = report.rollout_log_probs().data();
  for (int i = 0; i < report.lengths_size(); ++i) {
    const size_t length = report.lengths(i);
    if (length == 0) continue;
    const int64_t lag = LagBetween(
        report.trainer_version(),
        report.rollout_versions(report.rollout_versions_size() == 1 ? 0 : i));
    AddSequence({trainer, length}, {rollout, length}, by_lag[lag]);
    trainer += length;
    rollout += length;
  }
  v1::MismatchRecord record;
  for (auto& [lag, sums] : by_lag) {
    if (lag != kUnknownLag) sums.set_lag(lag);
    sums.set_reports(1);
    sums.set_temperature(report.temperature());
    *record.add_sums() = std::move(sums);
  }
  return record;
}

void Merge(const v1::MismatchRecord& from, v1::MismatchRecord& into) {
  auto& all = *into.mutable_sums();
  for (const v1::MismatchSums& sums : from.sums()) {
    const auto same = std::find_if(all.begin(), all.end(), [&](auto& other) {
      return LagOf(other) == LagOf(sums);
    });
    if (same == all.end()) {
      *all.Add() = sums;
    } else {
      Add(sums, *same);
    }
  }
  std::sort(all.pointer_begin(), all.pointer_end(),
            [](auto* a, auto* b) { return LagOf(*a) < LagOf(*b); });
}

void AddBands(const v1::MismatchSums& from, v1::MismatchSums& into) {
  AddEach(from.bands(), *into.mutable_bands());
}

const v1::MismatchSums* AtLagZero(const v1::MismatchRecord& record) {
  for (const v1::MismatchSums& sums : record.sums()) {
    if (LagOf(sums) == 0) return &sums;
  }
  return nullptr;
}

v1::Mismatch MismatchOf(const v1::MismatchSums& sums) {
  v1::Mismatch figures = MeansOf(sums, sums.bands_size());
  if (sums.has_lag()) figures.set_lag(sums.lag());
  figures.set_reports(sums.reports());
  figures.set_non_finite(sums.non_finite());
  if (sums.temperature() > 0) figures.set_temperature(sums.temperature());
  if (figures.tokens() == 0) return figures;
  figures.set_log_probability_gap_p99(Percentile99(sums, figures.tokens()));
  figures.set_log_probability_gap_max(sums.gap_max());
  for (int i = 0; i < sums.by_length_size(); ++i) {
    const v1::SequenceSums& alike = sums.by_length(i);
    if (alike.sequences() == 0) continue;
    const auto count = static_cast<double>(alike.sequences());
    figures.set_sequences(figures.sequences() + alike.sequences());
    v1::SequenceLogRatio& ratio = *figures.add_sequence_log_ratio();
    ratio.set_length(uint64_t{1} << i);
    ratio.set_sequences(alike.sequences());
    ratio.set_mean(alike.log_ratio() / count);
    ratio.set_rms(std::sqrt(alike.log_ratio_squared() / count));
  }
  return figures;
}

v1::Mismatch MismatchWithoutOutliers(const v1::MismatchSums& sums) {
  int bands = sums.bands_size();
  uint64_t spare = 1 + MeansOf(sums, bands).tokens() / kTokensPerOutlier;
  for (; bands > 1 && sums.bands(bands - 1).tokens() <= spare; --bands) {
    spare -= sums.bands(bands - 1).tokens();
  }
  return MeansOf(sums, bands);
}

}  // namespace unstick
