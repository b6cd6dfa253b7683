#include "clients/cli/comparison.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "base/text.h"
#include "figures/parts.h"
#include "figures/sticking.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/pass.h"

namespace unstick::cli {
namespace {

absl::Status CheckSameTensors(const Manifest& before, const Manifest& after) {
  std::vector<Tensor> expected = before.tensors();
  for (Tensor& tensor : expected) {
    // A trainer widens a 16-bit model to make its masters, which is exact.
    const auto position = after.Find(tensor.name);
    if (!position || !tensor.rounded) continue;
    const Tensor& now = after.tensors()[*position];
    const bool from_fp8 = tensor.dtype == Dtype::kFloat8E4m3fn && now.rounded;
    if ((now.dtype == Dtype::kFloat32 || from_fp8) &&
        now.shape == tensor.shape) {
      tensor.dtype = now.dtype;
    }
  }
  std::vector<std::string> found =
      Differences(Manifest(std::move(expected)), after);
  for (const Tensor& now : after.tensors()) {
    const auto position = before.Find(now.name);
    if (!position || before.tensors()[*position].name == now.name) continue;
    found.push_back(fmt::format("tensor {} is no longer tied to {}",
                                Quoted(now.name),
                                Quoted(before.tensors()[*position].name)));
  }
  if (found.empty()) return absl::OkStatus();
  return Refused("the second checkpoint has other tensors than the first: {}",
                 JoinSome(found, "; "));
}

// A stretch of one tensor in one checkpoint.
class Stretch {
 public:
  Stretch(FloatCheckpoint& checkpoint, uint64_t step)
      : checkpoint_(checkpoint),
        draw_(DrawForStep(checkpoint.rounding(), step)) {}

  absl::Status Read(size_t position, FlatRange part, bool round, int threads) {
    masters_.resize(part.count);
    RETURN_IF_ERROR(checkpoint_.Read(position, part.start, masters_));
    served_ = masters_;
    saturated_ = 0;
    if (!round) return absl::OkStatus();

    const std::string& name = checkpoint_.manifest().tensors()[position].name;
    const Rounding& rounding = checkpoint_.rounding();
    bits_.resize(2 * part.count);
    const PassJob job = {.strip = {part.start, part.count},
                         .rounded = true,
                         .key = TensorKey(name, rounding.seed),
                         .source = std::as_bytes(std::span(masters_)).data(),
                         .served = bits_.data()};
    saturated_ = cpu::RunPass({&job, 1}, draw_, threads)[0].saturated;
    if (draw_.fp16 && saturated_ > 0) {
      return Invalid("tensor {} has a value that overflows fp16", Quoted(name));
    }
    Widen(ServedDtype(rounding.mode), bits_.data(), served_);
    return absl::OkStatus();
  }

  WeightAt at(size_t i) const { return {masters_[i], served_[i]}; }
  Draw draw() const { return draw_; }
  uint64_t saturated() const { return saturated_; }

 private:
  FloatCheckpoint& checkpoint_;
  Draw draw_;
  std::vector<float> masters_;
  std::vector<float> served_;
  std::vector<std::byte> bits_;
  uint64_t saturated_ = 0;
};

Noise NoiseOf(Dtype stored, Draw before, Draw after) {
  if (stored == Dtype::kBfloat16) return Noise::kOneGrid;
  if (stored == Dtype::kFloat16 || after.fp16) return Noise::kFp16Grid;
  return before.tick == after.tick ? Noise::kOneGrid : Noise::kFreshDraws;
}

// Leaves out a weight that is not finite on both sides.
TensorSums SumsOf(const Stretch& before, const Stretch& after, size_t first,
                  size_t end, Noise noise) {
  TensorSums sums;
  uint64_t changed = 0;
  for (size_t i = first; i < end; ++i) {
    const WeightAt base = before.at(i);
    const WeightAt now = after.at(i);
    if (!std::isfinite(base.master) || !std::isfinite(now.master)) continue;
    sums.Add(base, &base, now, noise);
    ++sums.weights;
    if (IsOnGrid(std::bit_cast<uint32_t>(now.master))) ++sums.on_grid;
    if (std::bit_cast<uint32_t>(base.served) !=
        std::bit_cast<uint32_t>(now.served)) {
      ++changed;
    }
  }
  sums.changed = changed;
  return sums;
}

class Total {
 public:
  void Add(std::span<const TensorSums> pieces, uint64_t elements) {
    for (const TensorSums& piece : pieces) total_.Add(piece);
    elements_ += elements;
  }
  v1::Sticking Figures() const {
    v1::Sticking figures = total_.Figures();
    figures.set_non_finite(elements_ - figures.weights());
    return figures;
  }

 private:
  StickingTotal total_;
  uint64_t elements_ = 0;
};

// Small pieces let threads share a tensor, and keep the counts of a TensorSums
// within their 32 bits. The result does not depend on the threads.
std::vector<TensorSums> PiecesOf(const Stretch& before, const Stretch& after,
                                 uint64_t length, Noise noise, int threads) {
  std::vector<TensorSums> pieces(CeilDiv(length, cpu::kTaskElements));
  cpu::ParallelFor(pieces.size(), length, threads, [&](size_t i) {
    const uint64_t first = i * cpu::kTaskElements;
    pieces[i] = SumsOf(before, after, first,
                       std::min(length, first + cpu::kTaskElements), noise);
  });
  pieces[0].saturated = after.saturated();
  return pieces;
}

// How much of a model is in tensors that hold only 16-bit values.
class Precision {
 public:
  void Add(const v1::Sticking& tensor, bool stored_narrow) {
    const auto weights = static_cast<double>(tensor.weights());
    const double side = stored_narrow || tensor.on_grid() == 1 ? -1 : 1;
    weights_ += side * weights;
    moved_ += side * weights * tensor.master_moved();
  }
  // Judged by the weights that moved, if any did: a frozen base has no say.
  bool IsOfMasters() const { return (moved_ != 0 ? moved_ : weights_) > 0; }

 private:
  double weights_ = 0;  // Each is the other tensors' count less theirs.
  double moved_ = 0;
};

// Rounded values would pass for masters that never stick and lose nothing.
v1::Sticking OnlyChanges(const v1::Sticking& all) {
  v1::Sticking some;
  some.set_weights(all.weights());
  some.set_sampled(all.sampled());
  some.set_non_finite(all.non_finite());
  if (all.weights() == 0) return some;
  some.set_changed(all.changed());
  some.set_on_grid(all.on_grid());
  some.set_master_moved(all.master_moved());
  *some.mutable_binades() = all.binades();
  for (v1::Binade& binade : *some.mutable_binades()) {
    binade.clear_stuck();
    binade.clear_stuck_nearest();
  }
  return some;
}

// Without a draw nothing is chance, so the exact figures decide.
void KeepWorstTensors(Comparison& comparison) {
  std::vector<v1::Part>& parts = comparison.parts;
  const size_t count = comparison.options.worst;
  const Mode mode = comparison.rounding.mode;
  if (comparison.masters && mode != Mode::kNearest && mode != Mode::kFp16) {
    KeepWorst(parts, count);
    return;
  }
  std::ranges::stable_sort(parts, {}, [&](const v1::Part& part) -> double {
    const v1::Sticking& figures = part.sticking();
    if (!comparison.masters) return figures.master_moved();
    return figures.has_update_delivered() ? figures.update_delivered()
                                          : INFINITY;
  });
  if (count > 0 && count < parts.size()) parts.resize(count);
}

}  // namespace

absl::StatusOr<Comparison> Compare(FloatCheckpoint& before,
                                   FloatCheckpoint& after,
                                   const ComparisonOptions& options,
                                   Progress& progress) {
  RETURN_IF_ERROR(CheckSameTensors(before.manifest(), after.manifest()));
  Comparison result;
  result.options = options;
  result.rounding = after.rounding();
  result.left_out = after.LeftOut();

  const int threads = cpu::DefaultThreads();
  Stretch base(before, options.before_step);
  Stretch now(after, options.after_step);
  Total model;
  Precision precision;
  for (const Group& group : after.Groups(options.detail)) {
    Total total;
    for (size_t position : group.tensors) {
      const Tensor& tensor = after.manifest().tensors()[position];
      const uint64_t count = ElementCount(tensor.shape);
      const bool round = tensor.dtype == Dtype::kFloat32;
      const Noise noise = NoiseOf(tensor.dtype, base.draw(), now.draw());
      if (!round) result.narrow += count;
      Total own;
      for (uint64_t at = 0; at < count; at += FloatCheckpoint::kChunk) {
        const uint64_t length = std::min(FloatCheckpoint::kChunk, count - at);
        RETURN_IF_ERROR(base.Read(position, {at, length}, round, threads));
        RETURN_IF_ERROR(now.Read(position, {at, length}, round, threads));
        const auto pieces = PiecesOf(base, now, length, noise, threads);
        for (Total* sum : {&own, &total, &model}) sum->Add(pieces, length);
        progress.Advance(length * SizeOf(tensor.dtype));
      }
      precision.Add(own.Figures(), !round);
    }
    if (options.detail == v1::DETAIL_UNSPECIFIED) continue;
    v1::Part& part = result.parts.emplace_back();
    part.set_name(group.name);
    *part.mutable_sticking() = total.Figures();
  }

  result.model = model.Figures();
  if (result.model.weights() == 0) {
    return Invalid(
        "every weight is a NaN or an infinity in one of the checkpoints");
  }
  result.masters = precision.IsOfMasters();
  if (!result.masters) {
    result.model = OnlyChanges(result.model);
    for (v1::Part& part : result.parts) {
      *part.mutable_sticking() = OnlyChanges(part.sticking());
    }
  }
  if (options.detail == v1::DETAIL_TENSORS) KeepWorstTensors(result);
  return result;
}

}  // namespace unstick::cli
