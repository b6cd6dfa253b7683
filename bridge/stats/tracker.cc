#include "bridge/stats/tracker.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "figures/grid_watch.h"
#include "figures/lineage.h"

namespace unstick {
namespace {

uint16_t TopHalf(float value) { return std::bit_cast<uint32_t>(value) >> 16; }
uint16_t NearestBits(float value) { return TopHalf(NearestBf16(value)); }
float Widen(uint16_t bf16) {
  return std::bit_cast<float>(uint32_t{bf16} << 16);
}

// By the contract. The digests have shown that this is what is served.
uint16_t ServedBits(const PassJob& job, float master, Draw draw,
                    uint64_t index) {
  const auto bits = std::bit_cast<uint32_t>(master);
  uint32_t dither = 0;
  if (!draw.nearest && (job.fp8 || !IsOnGrid(bits))) {
    dither = DitherAt(DitherBlock(job.key, draw.tick, index / kDithersPerBlock),
                      index % kDithersPerBlock);
  }
  return job.fp8 ? RoundBitsToFp8(bits, job.exponent, draw, dither).bits
                 : RoundWithDraw(bits, draw, dither).bits;
}

float ServedValue(const Tensor& tensor, uint16_t bits) {
  if (tensor.exponent) return Fp8ToFloat(bits, *tensor.exponent);
  return tensor.served_dtype() == Dtype::kFloat16 ? Fp16ToFloat(bits)
                                                  : Widen(bits);
}

bool IsAllOnGrid(const Tensor& tensor, const Tally& tally) {
  return !tensor.rounded || tally.on_grid == ElementCount(tensor.shape);
}

uint64_t FingerprintOf(const Definition& definition, uint64_t every) {
  const Rounding& rounding = definition.rounding;
  uint64_t hash = TensorKey(fmt::format("{} {} {}", ModeName(rounding.mode),
                                        rounding.redraw_every, every),
                            rounding.seed);
  for (const Tensor& tensor : definition.manifest.tensors()) {
    hash = TensorKey(tensor.name, hash);
    hash = TensorKey(FormatType(tensor.dtype, tensor.shape),
                     hash + (tensor.rounded ? 1 : 0));
    if (tensor.exponent)
      hash = TensorKey(std::to_string(*tensor.exponent), hash);
  }
  return hash;
}

}  // namespace

Tracker::Tracker(std::shared_ptr<const Definition> definition,
                 std::optional<uint64_t> sample_every)
    : definition_(std::move(definition)),
      every_(SampleEvery(definition_->manifest, sample_every)),
      fingerprint_(FingerprintOf(*definition_, every_)),
      samples_(SamplesOf(definition_->manifest, every_)) {
  for (const TensorSample& sample : samples_) {
    first_slot_.push_back(first_slot_.back() + sample.size());
  }
}

absl::StatusOr<std::vector<float>> Tracker::Merge(
    const ObservedVersion& observed) const {
  std::vector<float> masters(size());
  for (uint32_t rank = 0; rank < observed.ranks.size(); ++rank) {
    const std::vector<Shard>& shards = observed.ranks[rank].layout->shards;
    const auto bytes = std::as_bytes(std::span(observed.ranks[rank].sample));
    size_t taken = 0;
    for (uint32_t i = 0; i < shards.size(); ++i) {
      const PlacedShard& placed = observed.plan->ranks[rank][i];
      if (placed.original != ShardId{rank, i}) continue;
      const std::span<float> slots = Slots(placed.tensor, masters);
      for (const Strip& strip : Strips(shards[i].shape, shards[i].region)) {
        samples_[placed.tensor].ForEachIn(strip, [&](uint64_t slot, uint64_t) {
          taken += sizeof(float);
          if (taken > bytes.size()) return;
          slots[slot] = LoadUnaligned<float>(&bytes[taken - sizeof(float)]);
        });
      }
    }
    if (taken != bytes.size()) {
      return Internal("rank {} sent a sample of {} bytes, not {}", rank,
                      bytes.size(), taken);
    }
  }
  // A bf16 mask may hold infinities, which would spoil every sum.
  std::ranges::replace_if(
      masters, [](float master) { return !std::isfinite(master); }, 0.0F);
  return masters;
}

Tracker::Snapshot Tracker::Serve(uint64_t version, uint64_t step,
                                 std::vector<float> masters) const {
  Snapshot snapshot = {version, step, DrawForStep(definition_->rounding, step),
                       std::move(masters), std::vector<uint16_t>(size())};
  for (size_t i = 0; i < samples_.size(); ++i) {
    const PassJob job = JobFor(tensors()[i], definition_->rounding.seed);
    const std::span<float> from = Slots(i, snapshot.masters);
    const std::span<uint16_t> to = Slots(i, snapshot.served);
    for (uint64_t slot = 0; slot < to.size(); ++slot) {
      to[slot] = job.rounded ? ServedBits(job, from[slot], snapshot.draw,
                                          samples_[i].IndexOf(slot))
                             : TopHalf(from[slot]);
    }
  }
  return snapshot;
}

void Tracker::SetBase(uint64_t version, uint64_t step,
                      std::vector<float> masters) {
  anchored_.assign(samples_.size(), true);
  anchors_.resize(size());
  std::ranges::transform(masters, anchors_.begin(), NearestBits);
  base_ = Serve(version, step, std::move(masters));
  previous_ = {};
}

bool Tracker::IsContinuedBy(const v1::Course& last, uint64_t step,
                            std::span<const float> masters) const {
  return Continues({base_.step, base_.masters}, {last.step(), last.distance()},
                   {step, masters});
}

TensorSums Tracker::Sum(size_t tensor, const Snapshot& now,
                        bool follows) const {
  const bool fp16 = tensors()[tensor].served_dtype() == Dtype::kFloat16;
  Noise noise = fp16 ? Noise::kFp16Grid : Noise::kOneGrid;
  if (!now.draw.nearest && now.draw.tick != base_.draw.tick) {
    noise = Noise::kFreshDraws;
  }
  TensorSums sums;
  for (uint64_t i = first_slot_[tensor]; i < first_slot_[tensor + 1]; ++i) {
    const auto at = [&](const Snapshot& snapshot) {
      return WeightAt{snapshot.masters[i],
                      ServedValue(tensors()[tensor], snapshot.served[i])};
    };
    const WeightAt previous = follows ? at(previous_) : WeightAt{};
    sums.Add(at(base_), follows ? &previous : nullptr, at(now), noise,
             {tensors()[tensor].exponent});
  }
  const Tally& tally = now.tallies[tensor];
  sums.weights = ElementCount(tensors()[tensor].shape);
  sums.every = samples_[tensor].every();
  sums.on_grid = tensors()[tensor].rounded ? tally.on_grid : sums.weights;
  sums.saturated = tally.saturated;
  return sums;
}

// The sample may miss a sparse update, which the exact counts often show.
bool Tracker::HasMoved(const Snapshot& now) const {
  const bool same_draw =
      now.draw.nearest || now.draw.tick == previous_.draw.tick;
  for (size_t i = 0; i < samples_.size(); ++i) {
    const Tally& then = previous_.tallies[i];
    const Tally& tally = now.tallies[i];
    if (tally.on_grid != then.on_grid) return true;
    const bool no_draw_counts =
        !tensors()[i].is_fp8() && IsAllOnGrid(tensors()[i], tally);
    if (tally.digest != then.digest && (same_draw || no_draw_counts)) {
      return true;
    }
  }
  return now.masters != previous_.masters;
}

v1::GridSigns Tracker::WatchGrid(const Snapshot& now) {
  v1::GridSigns signs;
  signs.set_all_on_grid(std::ranges::any_of(tensors(), HasFigures));
  GridWatch watch;
  std::vector<float> then;
  for (size_t i = 0; i < samples_.size(); ++i) {
    const std::span<const float> masters = Slots(i, now.masters);
    const std::span<uint16_t> anchors = Slots(i, anchors_);
    if (!IsAllOnGrid(tensors()[i], now.tallies[i])) {
      signs.set_all_on_grid(false);
      anchored_[i] = false;
      continue;
    }
    if (!anchored_[i]) {
      std::ranges::transform(masters, anchors.begin(), NearestBits);
      anchored_[i] = true;
    }
    then.resize(anchors.size());
    std::ranges::transform(anchors, then.begin(), Widen);
    if (!watch.Add(then, masters)) continue;
    if (signs.tensors() == 0) signs.set_example(tensors()[i].name);
    signs.set_tensors(signs.tensors() + 1);
  }
  signs.set_sampled(watch.sampled());
  signs.set_moved(watch.moved());
  signs.set_still_from(watch.StillFrom());
  return signs;
}

Summed Tracker::Advance(const ObservedVersion& observed,
                        std::vector<float> masters) {
  const v1::Version& version = observed.version;
  Snapshot now = Serve(version.number(), version.step(), std::move(masters));
  now.tallies = observed.tallies;
  const bool follows =
      previous_.version > 0 && previous_.version + 1 == now.version;

  // A run with nothing to round still has figures, of its bf16 tensors.
  const bool rounds = version.counts().rounded() > 0;
  Summed summed;
  StickingTotal total;
  uint64_t most_saturated = 0;
  for (size_t i = 0; i < samples_.size(); ++i) {
    const Tensor& tensor = tensors()[i];
    if (!HasFigures(tensor) || tensor.rounded != rounds) continue;
    TensorSums sums = Sum(i, now, follows);
    if (rounds && version.counts().has_changed()) {
      sums.changed = now.tallies[i].changed;
    }
    if (sums.saturated > most_saturated) {
      most_saturated = sums.saturated;
      summed.totals.set_most_saturated(tensor.name);
    }
    total.Add(sums);
    summed.detail.Add(tensor.name, sums);
  }
  *summed.totals.mutable_model() = total.Figures();
  *summed.totals.mutable_grid() = WatchGrid(now);
  summed.totals.set_sample_every(every_);
  if (size() > 0) {
    summed.totals.set_base_version(base_.version);
    v1::Course& course = *summed.totals.mutable_course();
    course.set_epoch(version.epoch());
    course.set_step(version.step());
    course.set_distance(DistanceBetween(base_.masters, now.masters));
    if (follows) summed.totals.set_moved(HasMoved(now));
  }
  previous_ = std::move(now);
  return summed;
}

}  // namespace unstick
