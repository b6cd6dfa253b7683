#include "figures/sticking.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/core/fp8.h"

namespace unstick {
namespace {

// floor(log2(abs(value))), and far below any binade for 0.
int ExponentOf(double value) {
  return static_cast<int>(std::bit_cast<uint64_t>(value) >> 52 & 0x7FF) - 1023;
}

double PowerOfTwo(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

double Fp16StepAt(float weight) {
  return PowerOfTwo(std::max(ExponentOf(weight), -14) - 10);
}

// The variance of a distance that is rounded at random to whole steps.
double DitherVariance(double distance, double step) {
  const double steps = std::abs(distance) / step;
  const double fraction = steps - std::floor(steps);
  return step * step * fraction * (1 - fraction);
}

void Count(WeightAt then, WeightAt now, float nearest, Grid grid,
           TensorSums::Moves& moves) {
  ++moves.seen;
  if (now.master == then.master) return;
  ++moves.moved;
  moves.stuck += now.served == then.served ? 1 : 0;
  moves.stuck_nearest += nearest == grid.Nearest(then.master) ? 1 : 0;
}

double Root(double variance) { return std::sqrt(std::max(variance, 0.0)); }

struct Estimate {
  double value;
  double error;
};

// The mean over `all` of something with the sums `first` and, squared,
// `second`. The error is 0 when every weight is sampled.
template <typename Sum>
std::optional<Estimate> Mean(const Sum& all, const Sum& first,
                             const Sum& second) {
  if (all.estimate == 0) return std::nullopt;
  const double mean = first.estimate / all.estimate;
  return Estimate{mean, Root(second.spread - 2 * mean * first.spread +
                             mean * mean * all.spread) /
                            all.estimate};
}

template <typename Sum>
std::optional<Estimate> Share(const Sum& some, const Sum& all) {
  return Mean(all, some, some);
}

}  // namespace

double Bf16StepAt(float weight) {
  return PowerOfTwo(std::max(ExponentOf(weight), -126) - 7);
}

float NearestBf16(float weight) {
  const auto bits = std::bit_cast<uint32_t>(weight);
  const uint32_t nearest = RoundBits(bits, NearestDither(bits)).bits;
  return std::bit_cast<float>(nearest << 16);
}

int BinadeOf(float weight) {
  return std::clamp(ExponentOf(weight) - kLowestBinade, 0, kBinades - 1);
}

double Grid::StepAt(float weight) const {
  if (!exponent) return Bf16StepAt(weight);
  return PowerOfTwo(std::max(ExponentOf(weight), *exponent - 6) - 3);
}

float Grid::Nearest(float weight) const {
  if (!exponent) return NearestBf16(weight);
  return Fp8ToFloat(RoundBitsToFp8(std::bit_cast<uint32_t>(weight), *exponent,
                                   {.nearest = true}, 0)
                        .bits,
                    *exponent);
}

void TensorSums::Add(WeightAt base, const WeightAt* previous, WeightAt now,
                     Noise noise, Grid grid) {
  const float nearest = grid.Nearest(now.master);
  const double step = grid.StepAt(now.master);
  const double off = (double{now.served} - now.master) / step;
  error[0] += off;
  error[1] += off * off;
  error[2] += off * off * off * off;

  if (previous != nullptr) {
    Count(*previous, now, nearest, grid, last);
    const double size = (double{now.master} - previous->master) /
                        (grid.StepAt(previous->master) / 2);
    if (size != 0) {
      ++update_size[std::clamp(ExponentOf(size) - kSmallestUpdate, 0,
                               kUpdateSizes - 1)];
    }
  }

  Count(base, now, nearest, grid, since_base[BinadeOf(base.master)]);
  const double dw = double{now.master} - base.master;
  if (dw == 0) return;
  update += dw * dw;
  delivered += dw * (double{now.served} - base.served);
  delivered_nearest += dw * (double{nearest} - grid.Nearest(base.master));
  // With no fresh draw, chance lies in where the base falls within its step.
  const double on_one_grid = DitherVariance(dw, step);
  double chance = on_one_grid;
  if (noise == Noise::kFreshDraws) {
    chance = DitherVariance(now.master, step) +
             DitherVariance(base.master, grid.StepAt(base.master));
  } else if (noise == Noise::kFp16Grid) {
    chance = DitherVariance(dw, Fp16StepAt(now.master));
  }
  variance += dw * dw * chance;
  variance_nearest += dw * dw * on_one_grid;
}

void StickingTotal::Moves::Add(const TensorSums::Moves& moves, double every) {
  seen.Add(moves.seen, every);
  moved.Add(moves.moved, every);
  stuck.Add(moves.stuck, every);
  stuck_nearest.Add(moves.stuck_nearest, every);
}

void StickingTotal::Add(const TensorSums& tensor) {
  weights_ += tensor.weights;
  on_grid_ += tensor.on_grid;
  saturated_ += tensor.saturated;
  changed_ = changed_ && tensor.changed
                 ? std::optional(*changed_ + *tensor.changed)
                 : std::nullopt;

  const auto every = static_cast<double>(tensor.every);
  last_.Add(tensor.last, every);
  for (int i = 0; i < kBinades; ++i) {
    if (tensor.since_base[i].seen == 0) continue;
    sampled_ += tensor.since_base[i].seen;
    since_base_.Add(tensor.since_base[i], every);
    binades_[i].Add(tensor.since_base[i], every);
  }
  for (int i = 0; i < kUpdateSizes; ++i) {
    update_size_[i] += every * tensor.update_size[i];
  }
  update_ += every * tensor.update;
  delivered_ += every * tensor.delivered;
  delivered_nearest_ += every * tensor.delivered_nearest;
  variance_ += every * every * tensor.variance;
  variance_nearest_ += every * every * tensor.variance_nearest;
  for (size_t i = 0; i < error_.size(); ++i) {
    error_[i].Add(tensor.error[i], every);
  }
}

v1::Sticking StickingTotal::Figures() const {
  v1::Sticking figures;
  figures.set_weights(weights_);
  figures.set_sampled(sampled_);
  figures.set_saturated(saturated_);
  if (weights_ == 0) return figures;
  const auto weights = static_cast<double>(weights_);
  figures.set_on_grid(static_cast<double>(on_grid_) / weights);
  if (changed_) figures.set_changed(static_cast<double>(*changed_) / weights);

  if (const auto share = Share(since_base_.moved, since_base_.seen)) {
    figures.set_master_moved(share->value);
    figures.set_master_moved_stderr(share->error);
  }
  if (const auto share = Share(since_base_.stuck, since_base_.moved)) {
    figures.set_stuck(share->value);
    figures.set_stuck_stderr(share->error);
  }
  if (const auto share = Share(since_base_.stuck_nearest, since_base_.moved)) {
    figures.set_stuck_nearest(share->value);
    figures.set_stuck_nearest_stderr(share->error);
  }
  if (const auto share = Share(last_.moved, last_.seen)) {
    figures.set_master_moved_last(share->value);
    figures.set_master_moved_last_stderr(share->error);
  }
  if (const auto share = Share(last_.stuck, last_.moved)) {
    figures.set_stuck_last(share->value);
    figures.set_stuck_last_stderr(share->error);
  }
  if (const auto share = Share(last_.stuck_nearest, last_.moved)) {
    figures.set_stuck_nearest_last(share->value);
    figures.set_stuck_nearest_last_stderr(share->error);
  }
  SetDelivered(figures);
  SetRoundingError(figures);
  SetHistograms(figures);
  return figures;
}

void StickingTotal::SetDelivered(v1::Sticking& figures) const {
  if (update_ == 0) return;
  figures.set_update_delivered(delivered_ / update_);
  figures.set_update_delivered_stderr(Root(variance_) / update_);
  figures.set_update_delivered_nearest(delivered_nearest_ / update_);
  figures.set_update_delivered_nearest_stderr(Root(variance_nearest_) /
                                              update_);
}

void StickingTotal::SetRoundingError(v1::Sticking& figures) const {
  if (const auto mean = Mean(since_base_.seen, error_[0], error_[1])) {
    figures.set_rounding_error_mean(mean->value);
    figures.set_rounding_error_mean_stderr(mean->error);
  }
  if (const auto square = Mean(since_base_.seen, error_[1], error_[2])) {
    const double rms = Root(square->value);
    figures.set_rounding_error_rms(rms);
    figures.set_rounding_error_rms_stderr(rms > 0 ? square->error / (2 * rms)
                                                  : 0);
  }
}

void StickingTotal::SetHistograms(v1::Sticking& figures) const {
  for (int i = 0; i < kUpdateSizes; ++i) {
    if (update_size_[i] == 0) continue;
    v1::UpdateSize& bucket = *figures.add_update_size();
    bucket.set_exponent(kSmallestUpdate + i);
    bucket.set_share(update_size_[i] / last_.moved.estimate);
  }
  for (int i = 0; i < kBinades; ++i) {
    const Moves& moves = binades_[i];
    if (moves.seen.estimate == 0) continue;
    v1::Binade& binade = *figures.add_binades();
    binade.set_exponent(kLowestBinade + i);
    binade.set_share(moves.seen.estimate / since_base_.seen.estimate);
    binade.set_master_moved(moves.moved.estimate / moves.seen.estimate);
    if (moves.moved.estimate == 0) continue;
    binade.set_stuck(moves.stuck.estimate / moves.moved.estimate);
    binade.set_stuck_nearest(moves.stuck_nearest.estimate /
                             moves.moved.estimate);
  }
}

}  // namespace unstick
