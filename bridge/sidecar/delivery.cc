#include "bridge/sidecar/delivery.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "bridge/transport/buckets.h"
#include "model/work_limits.h"
#include "proto/convert.h"

namespace unstick {

Delivery::Delivery(const Sidecar& sidecar, DeltaSource& deltas,
                   const Cancelled& cancelled)
    : sidecar_(sidecar),
      deltas_(deltas),
      cancelled_(cancelled),
      ring_(sidecar.staging, Staging::Use::kSubscriber),
      staged_(sidecar) {}

absl::Status Delivery::Start(const Lease& lease, Slices& slices,
                             const std::vector<bool>& needed, Client client,
                             std::optional<LocalWeights> own,
                             Subscriptions::Share* subscription) {
  now_ = {};
  now_.lease = &lease;
  now_.slices = &slices;
  now_.client = client;
  const bool is_all_here =
      subscription != nullptr && own &&
      std::ranges::count(HeldWhole(lease.definition->manifest, *own->layout(),
                                   slices.Wants(needed)),
                         false) == 0;
  now_.supplies[kOwnShards] = std::move(own);
  if (subscription != nullptr && !is_all_here) {
    ASSIGN_OR_RETURN(std::shared_ptr<const Copy> copy, Await(*subscription));
    now_.supplies[kStoredCopy].emplace(std::move(copy));
  }
  RETURN_IF_ERROR(UpdatePlan(needed));
  RETURN_IF_ERROR(TakeRing());
  if (const std::optional<LocalWeights>& stored = now_.supplies[kStoredCopy]) {
    ExpectRecorded(plan_.readings[kStoredCopy].recorded, *stored->copy());
  }
  for (const Want& want : plan_.staged)
    now_.lacking[want.slice] = ElementCount(*want.region);
  for (size_t i = 0; is_staged() && i < plan_.readings[kOwnShards].moves.size();
       ++i) {
    const Move& move = plan_.readings[kOwnShards].moves[i];
    if (now_.lacking.contains(move.piece.slice))
      now_.lacking[move.piece.slice] -= move.strip.count();
  }
  return staged_.Start(lease, plan_.staged, client.location);
}

absl::StatusOr<std::shared_ptr<const Copy>> Delivery::Await(
    Subscriptions::Share& share) {
  const Clock::time_point start = Clock::now();
  while (true) {
    ASSIGN_OR_RETURN(std::shared_ptr<const Copy> copy,
                     share.Await(now_.lease->draft, After(0.05)));
    if (copy != nullptr) {
      transfer_seconds_ += SecondsSince(start);
      return copy;
    }
    if (const absl::Status expired = now_.lease->Check(); !expired.ok()) {
      const std::string delay = sidecar_.links.Delay();
      return TimedOut("{}, waiting for {}", MessageOf(expired),
                      delay.empty() ? "the sidecars that hold it" : delay);
    }
    if (cancelled_())
      return absl::CancelledError("it disconnected during a load");
  }
}

absl::Status Delivery::UpdatePlan(const std::vector<bool>& needed) {
  static const auto nothing = std::make_shared<const Holding>();
  CopyPlan plan;
  bool is_same = plan_.needed == needed;
  for (size_t i = 0; i < plan.readings.size(); ++i) {
    Reading& reading = plan.readings[i];
    reading.layout = nothing;
    if (std::optional<LocalWeights>& supply = now_.supplies[i]) {
      absl::StatusOr<std::shared_ptr<const SharedBuffer>> found =
          supply->Buffer();
      // The holders let go of a version once a copy has all that its loads
      // read.
      if (!found.ok() && i == kOwnShards && now_.supplies[kStoredCopy]) {
        supply.reset();
        return UpdatePlan(needed);
      }
      ASSIGN_OR_RETURN(const auto buffer, std::move(found));
      reading.layout = supply->layout();
      reading.in_place =
          now_.client.shared && buffer->location() == now_.client.location;
      if (reading.in_place) now_.in_place[i] = buffer;
    }
    const Reading& before = plan_.readings[i];
    is_same =
        is_same && before.in_place == reading.in_place &&
        (before.layout == reading.layout || *before.layout == *reading.layout);
  }
  if (is_same) return absl::OkStatus();

  const Manifest& manifest = now_.lease->definition->manifest;
  const std::vector<Want> wants = now_.slices->Wants(needed);
  Reading& own = plan.readings[kOwnShards];
  Reading& copy = plan.readings[kStoredCopy];
  ASSIGN_OR_RETURN(LoadPlan routes,
                   PlanLoad(manifest, *own.layout, *copy.layout, wants));
  own.moves = std::move(routes.from_own);
  copy.moves = std::move(routes.from_copy);
  copy.recorded = WholeExtentsOf(*copy.layout, copy.moves);
  plan.staged = std::move(routes.staged);
  for (const Want& want : wants)
    plan.bytes += ElementCount(*want.region) *
                  SizeOf(manifest.tensors()[want.tensor].served_dtype());
  plan.bytes_fetched = plan.bytes;
  for (const Move& move : own.moves) plan.bytes_fetched -= move.bytes();
  for (Reading& reading : plan.readings) {
    for (const Move& move : reading.moves) {
      const size_t slice = move.piece.slice;
      if (!reading.in_place) {
        plan.packed_bytes += move.bytes() + kSmallestBucket;
      } else if (!now_.slices->IsWhole(slice) &&
                 !reading.recorded.slices.contains(slice)) {
        reading.to_digest.push_back(move);
      }
    }
  }
  plan.needed = needed;
  plan_ = std::move(plan);
  return absl::OkStatus();
}

absl::Status Delivery::TakeRing() {
  uint64_t slot_size =
      std::min(RoundUp(plan_.packed_bytes, 64), sidecar_.host_chunk_size);
  if (slot_size > 0) {
    ASSIGN_OR_RETURN(now_.ring,
                     ring_.GetUpTo(slots() * slot_size, now_.client.location));
    slot_size = std::min(slot_size, now_.ring->size() / slots() / 64 * 64);
  }
  if (std::exchange(plan_.slot_size, slot_size) == slot_size &&
      !plan_.steps.empty())
    return absl::OkStatus();
  plan_.steps.clear();
  for (size_t i = 0; i < plan_.readings.size(); ++i) {
    const Reading& reading = plan_.readings[i];
    if (reading.in_place && !reading.moves.empty())
      plan_.steps.insert(plan_.steps.begin(), {i});
    if (reading.in_place) continue;
    for (Bucket& bucket : FillBuckets(reading.moves, slot_size))
      plan_.steps.push_back({i, std::move(bucket)});
  }
  return absl::OkStatus();
}

// The digests that were checked on arrival, so that no later damage goes
// unseen.
void Delivery::ExpectRecorded(const WholeExtents& recorded, const Copy& copy) {
  for (const auto& [slice, extent] : recorded.pairs)
    now_.slices->Expect(slice, copy.digests[extent]);
}

absl::Status Delivery::Share(const SharedBuffer& buffer, v1::Batch& batch) {
  auto& [ticket, message] = now_.shared[buffer.id()];
  if (ticket == nullptr) {
    ASSIGN_OR_RETURN(ticket,
                     sidecar_.Share(buffer, ClientAccess::kReadOnly, message));
  }
  *batch.mutable_buffer() = message;
  return absl::OkStatus();
}

absl::Status Delivery::Next(v1::Batch& batch) {
  RETURN_IF_ERROR(now_.failure);
  RETURN_IF_ERROR(now_.lease->Check());
  if (now_.sent < plan_.steps.size()) return NextStep(batch);
  if (!staged_.IsOver()) return NextWindow(batch);
  batch.set_last(true);
  return absl::OkStatus();
}

absl::Status Delivery::MakeReady() {
  const uint64_t offset = SlotOf(now_.ready);
  const auto& [supply, bucket] = plan_.steps[now_.ready++];
  const std::optional<LocalWeights>& weights = now_.supplies[supply];
  if (bucket.moves.empty() || !weights) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto buffer, weights->Access());
  ASSIGN_OR_RETURN(const auto digests,
                   PackBucket(sidecar_.device, bucket.moves, buffer->data(),
                              now_.ring->data() + offset));
  for (size_t i = 0; i < digests.size(); ++i) {
    const size_t slice = bucket.moves[i].piece.slice;
    if (!plan_.readings[supply].recorded.slices.contains(slice))
      now_.slices->Expect(slice, digests[i]);
  }
  return absl::OkStatus();
}

absl::Status Delivery::NextStep(v1::Batch& batch) {
  if (now_.ready == now_.sent) RETURN_IF_ERROR(MakeReady());
  const uint64_t offset = SlotOf(now_.sent);
  const auto& [supply, bucket] = plan_.steps[now_.sent++];
  const Reading& reading = plan_.readings[supply];
  batch.set_last(now_.sent == plan_.steps.size() && staged_.IsOver());
  if (reading.in_place) {
    batch.set_same_pieces(
        std::exchange(plan_.client_has_pieces, batch.last() && now_.sent == 1));
    for (size_t i = 0; !batch.same_pieces() && i < reading.moves.size(); ++i)
      *batch.add_pieces() = ToProto(reading.moves[i].piece);
    return Share(*now_.in_place[supply], batch);
  }
  for (const Move& move : bucket.moves)
    *batch.add_pieces() = ToProto(PieceInBucket(move, offset));
  if (now_.client.shared) {
    batch.set_lent(!batch.last());
    return Share(*now_.ring, batch);
  }
  const std::byte* bytes = now_.ring->host_data();
  if (auto code = deltas_.Encode(*now_.lease, *now_.slices, now_.supplies,
                                 supply, bucket, bytes)) {
    batch.set_delta(*std::move(code));
  } else {
    batch.set_data(bytes, bucket.size);
  }
  return absl::OkStatus();
}

absl::Status Delivery::NextWindow(v1::Batch& batch) {
  const auto [share, wants] = staged_.TakeNext();
  ASSIGN_OR_RETURN(now_.window, Await(share));
  const Copy& copy = *now_.window;
  const Manifest& manifest = now_.lease->definition->manifest;
  const Holding* const only[] = {copy.layout.get()};
  RETURN_IF_ERROR(CheckRoutable(manifest, only, wants));
  const std::vector<Move> moves = Route(manifest, *copy.layout, wants);
  ExpectRecorded(WholeExtentsOf(*copy.layout, moves), copy);
  for (const Move& move : moves) {
    now_.lacking[move.piece.slice] -= move.strip.count();
    *batch.add_pieces() = ToProto(move.piece);
  }
  batch.set_last(staged_.IsOver());
  for (auto slice = now_.lacking.begin();
       batch.last() && slice != now_.lacking.end(); ++slice) {
    if (slice->second != 0)
      return Unavailable("the holders of tensor {} changed during the load",
                         Quoted(now_.slices->name(slice->first)));
  }
  if (!now_.client.shared) {
    batch.set_data(copy.buffer->host_data(), copy.layout->size);
    return absl::OkStatus();
  }
  batch.set_lent(!batch.last());
  return Share(*copy.buffer, batch);
}

absl::Status Delivery::DigestInPlace() {
  if (std::exchange(now_.in_place_digested, true)) return absl::OkStatus();
  for (size_t i = 0; i < plan_.readings.size(); ++i) {
    const std::vector<Move>& moves = plan_.readings[i].to_digest;
    const std::optional<LocalWeights>& weights = now_.supplies[i];
    if (moves.empty() || !weights) continue;
    ASSIGN_OR_RETURN(const auto buffer, weights->Access());
    ASSIGN_OR_RETURN(const auto digests, PackBucket(sidecar_.device, moves,
                                                    buffer->data(), nullptr));
    for (size_t move = 0; move < moves.size(); ++move)
      now_.slices->Expect(moves[move].piece.slice, digests[move]);
  }
  return absl::OkStatus();
}

void Delivery::Overlap() {
  now_.failure.Update(DigestInPlace());
  if (now_.failure.ok() && now_.ready == now_.sent &&
      now_.ready < plan_.steps.size())
    now_.failure = MakeReady();
}

absl::Status Delivery::Confirm() {
  RETURN_IF_ERROR(now_.lease->Check());
  RETURN_IF_ERROR(now_.failure);
  for (size_t i = 0; i < plan_.readings.size(); ++i) {
    const Reading& reading = plan_.readings[i];
    const std::optional<LocalWeights>& weights = now_.supplies[i];
    // The sidecar's own shards are pinned while they are packed.
    if (weights && !reading.moves.empty() &&
        (reading.in_place || i == kStoredCopy))
      RETURN_IF_ERROR(weights->Access().status());
  }
  return absl::OkStatus();
}

void Delivery::End(bool succeeded) {
  staged_.End(succeeded);
  if (!succeeded) plan_.client_has_pieces = false;
  now_ = {};
}

}  // namespace unstick
