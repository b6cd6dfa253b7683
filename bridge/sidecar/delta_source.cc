#include "bridge/sidecar/delta_source.h"

#include <algorithm>
#include <vector>

#include "base/text.h"
#include "bridge/transport/buckets.h"
#include "kernels/cpu/parallel.h"
#include "kernels/delta/delta.h"

namespace unstick {
namespace {

std::optional<delta::Redraw> RedrawOf(const Tensor& tensor, const Strip& strip,
                                      const Rounding& rounding,
                                      uint64_t base_step, uint64_t next_step) {
  const Draw base = DrawForStep(rounding, base_step);
  const Draw next = DrawForStep(rounding, next_step);
  // The code knows the flips of 16-bit words only.
  if (!tensor.rounded || tensor.is_fp8()) return {};
  if (next.nearest || base.tick == next.tick) return {};
  return delta::Redraw{TensorKey(tensor.name, rounding.seed),
                       base.tick,
                       next.tick,
                       strip.first,
                       strip.length,
                       strip.stride};
}

}  // namespace

DeltaSource::DeltaSource(const Sidecar& sidecar)
    : sidecar_(sidecar), packed_(sidecar.staging, Staging::Use::kSubscriber) {}

void DeltaSource::Begin(const v1::Base& offer) {
  offered_ = offer.format() == delta::kFormat;
  always_ = offer.always();
  active_ = offered_ && (always_ || choice_.Worthwhile());
  used_ = cut_short_ = false;
  if (!active_) base_ = {};
}

void DeltaSource::NoteLoaded(const Lease& lease, const Supplies& supplies,
                             uint64_t bytes, double seconds) {
  if (!used_ || !cut_short_) choice_.Note(used_, bytes, seconds);
  base_ = {supplies, lease.record.step()};
  if (offered_ && (always_ || choice_.Worthwhile())) {
    base_.spared = sidecar_.store.Spare(lease.run, lease.draft);
  }
}

absl::StatusOr<std::shared_ptr<SharedBuffer>> DeltaSource::PackBase(
    const LocalWeights& base, const Bucket& bucket) {
  room_ = std::max(room_, bucket.size);
  ASSIGN_OR_RETURN(std::shared_ptr<SharedBuffer> packed,
                   packed_.Get(room_, Location::kHost));
  ASSIGN_OR_RETURN(const auto buffer, base.Access());
  RETURN_IF_ERROR(
      PackBucket(sidecar_.device, bucket.moves, buffer->data(), packed->data())
          .status());
  RETURN_IF_ERROR(base.Access().status());
  return packed;
}

std::optional<std::string> DeltaSource::Encode(
    const Lease& lease, Slices& slices, const Supplies& supplies, size_t supply,
    const Bucket& bucket, const std::byte* next) {
  const auto has_base = [&](const Move& move) {
    return slices.HasBase(move.piece.slice);
  };
  if (!active_ || std::ranges::none_of(bucket.moves, has_base)) return {};
  const std::optional<LocalWeights>& before = base_.supplies[supply];
  const std::optional<LocalWeights>& now = supplies[supply];
  // Otherwise the same offsets would mean other elements.
  if (!before || !now || !before->IsLaidOutLike(*now)) return {};
  const auto base = PackBase(*before, bucket);
  if (!base.ok()) {
    active_ = false;
    cut_short_ = true;
    return {};
  }
  const Definition& definition = *lease.definition;
  std::vector<delta::Change> changes;
  for (const Move& move : bucket.moves) {
    delta::Change& change = changes.emplace_back();
    change.next = {next + move.bucket_offset, move.bytes()};
    if (!has_base(move)) continue;
    slices.NotePatched(move.piece.slice);
    change.base = (*base)->host_data() + move.bucket_offset;
    change.redraw =
        RedrawOf(slices.tensor(move.piece.slice), move.strip,
                 definition.rounding, base_.step, lease.record.step());
  }
  used_ = true;
  return delta::Encode(changes, cpu::DefaultThreads());
}

}  // namespace unstick
