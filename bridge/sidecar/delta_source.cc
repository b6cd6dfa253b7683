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
  if (!tensor.rounded || next.nearest || base.tick == next.tick) return {};
  return delta::Redraw{TensorKey(tensor.name, rounding.seed),
                       base.tick,
                       next.tick,
                       strip.first,
                       strip.length,
                       strip.stride};
}

}  // namespace

DeltaSource::DeltaSource(const Sidecar& sidecar, const Cancelled& cancelled)
    : sidecar_(sidecar),
      cancelled_(cancelled),
      packed_(sidecar.staging),
      landing_(sidecar.staging) {}

void DeltaSource::Begin(const Lease& lease, const v1::Base& offer) {
  offered_ = offer.format() == delta::kFormat;
  always_ = offer.always();
  // With other holders, the same offsets would mean other elements.
  active_ = offered_ && base_.holders == lease.holders &&
            (always_ || choice_.Worthwhile());
  used_ = cut_short_ = false;
}

void DeltaSource::NoteLoaded(const Lease& lease, uint64_t bytes,
                             double seconds) {
  if (!used_ || !cut_short_) choice_.Note(used_, bytes, seconds);
  base_ = {lease.holders, lease.draft, lease.record.step()};
  if (offered_ && (always_ || choice_.Worthwhile())) {
    base_.spared = sidecar_.store.Spare(lease.run, lease.draft);
  }
}

absl::Status DeltaSource::FetchBase(const Lease& lease, const Bucket& bucket,
                                    const SharedBuffer& to) {
  ASSIGN_OR_RETURN(const std::shared_ptr<SharedBuffer> landing,
                   landing_.Get(to.size(), sidecar_.device.home()));
  std::future<v1::Fetched> answer = sidecar_.links.Fetch(
      FetchOf(bucket, lease.holders->sidecars[bucket.holder].id(), lease.run,
              base_.draft),
      {landing, 0, bucket.size});
  while (answer.wait_until(After(0.05)) != std::future_status::ready) {
    RETURN_IF_ERROR(lease.Check());
    if (cancelled_()) return absl::CancelledError("it disconnected");
  }
  if (answer.get().has_failure()) return NotFound("the base is gone");
  return DigestBucket(sidecar_.device, bucket.moves, landing->data(), to.data())
      .status();
}

absl::StatusOr<std::shared_ptr<SharedBuffer>> DeltaSource::PackBase(
    const Lease& lease, const Bucket& bucket) {
  room_ = std::max(room_, bucket.size);
  ASSIGN_OR_RETURN(std::shared_ptr<SharedBuffer> packed,
                   packed_.Get(room_, Location::kHost));
  if (lease.holders->sidecars[bucket.holder].id() != sidecar_.id) {
    RETURN_IF_ERROR(FetchBase(lease, bucket, *packed));
    return packed;
  }
  ASSIGN_OR_RETURN(const WeightStore::Pin pin,
                   sidecar_.store.Access(lease.run, base_.draft));
  RETURN_IF_ERROR(PackBucket(sidecar_.device, bucket.moves, pin->buffer->data(),
                             packed->data())
                      .status());
  return packed;
}

std::optional<std::string> DeltaSource::Encode(const Lease& lease,
                                               Slices& slices,
                                               const Bucket& bucket,
                                               const std::byte* next) {
  const auto has_base = [&](const Move& move) {
    return slices.HasBase(move.piece.slice);
  };
  if (!active_ || std::ranges::none_of(bucket.moves, has_base)) return {};
  const auto base = PackBase(lease, bucket);
  if (!base.ok()) {
    landing_.Forget();  // A transfer may yet land there.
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
