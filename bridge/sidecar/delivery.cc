#include "bridge/sidecar/delivery.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/text.h"
#include "bridge/transport/buckets.h"
#include "model/work_limits.h"
#include "proto/convert_cluster.h"

namespace unstick {

// How long a holder is avoided after a failure, where replicas allow.
constexpr double kShunSeconds = 600;

Delivery::Delivery(const Sidecar& sidecar, DeltaSource& deltas,
                   const Cancelled& cancelled)
    : sidecar_(sidecar),
      deltas_(deltas),
      cancelled_(cancelled),
      ring_(sidecar.staging),
      landing_(sidecar.staging) {}

absl::Status Delivery::Start(const Lease& lease, Slices& slices,
                             const std::vector<bool>& needed, Client client) {
  now_ = {};
  now_.lease = &lease;
  now_.slices = &slices;
  now_.client = client;
  const std::vector<v1::Holder>& holders = lease.holders->sidecars;
  for (size_t i = 0; i < holders.size(); ++i) {
    if (holders[i].id() != sidecar_.id || !lease.usable[i]) continue;
    now_.own = i;
    ASSIGN_OR_RETURN(const auto pin,
                     sidecar_.store.Access(lease.run, lease.draft));
    if (client.shared && pin->buffer->location() == client.location) {
      now_.stored = pin->buffer;
    }
  }
  PlanKey key = {lease.holders, WithoutFailed().value_or(lease.usable), needed,
                 now_.stored != nullptr};
  if (key != plan_.key) {
    RETURN_IF_ERROR(CheckRoutable(lease.definition->manifest,
                                  lease.holders->holdings,
                                  slices.Wants(needed)));
    MakePlan(std::move(key));
  }
  RETURN_IF_ERROR(TakeStaging());
  RequestBuckets();
  return absl::OkStatus();
}

std::optional<std::vector<bool>> Delivery::WithoutFailed() const {
  const Lease& lease = *now_.lease;
  std::vector<bool> usable = lease.usable;
  for (size_t i = 0; i < usable.size(); ++i) {
    const auto failed = failed_.find(lease.holders->sidecars[i].id());
    if (failed != failed_.end() && SecondsSince(failed->second) < kShunSeconds)
      usable[i] = false;
  }
  if (usable != lease.usable &&
      Covers(lease.definition->manifest, lease.holders->holdings, usable)) {
    return usable;
  }
  return std::nullopt;
}

absl::Status Delivery::Blame(size_t holder, const absl::Status& failure) {
  const v1::Holder& sidecar = now_.lease->holders->sidecars[holder];
  failed_[sidecar.id()] = Clock::now();
  // The client tries again after kUnavailable.
  return WithContext(
      "cannot fetch from sidecar " + Quoted(sidecar.name()),
      WithoutFailed() ? Unavailable("{}", MessageOf(failure)) : failure);
}

void Delivery::MakePlan(PlanKey key) {
  static std::atomic<uint64_t> plans = 0;
  const uint64_t turn = std::hash<std::string>()(sidecar_.id) / 2 + plans++;
  const Holders& holders = *key.holders;
  std::vector<std::vector<Move>> moves =
      Route(now_.lease->definition->manifest, holders.holdings, key.usable,
            now_.slices->Wants(key.needed), {now_.own, turn});
  plan_ = {};
  std::vector<uint64_t> limits;
  for (size_t i = 0; i < moves.size(); ++i) {
    const bool own = i == now_.own;
    limits.push_back(own ? sidecar_.host_chunk_size
                         : std::min(sidecar_.bucket_size,
                                    holders.sidecars[i].bucket_size()));
    for (const Move& move : moves[i]) {
      plan_.bytes += move.bytes();
      plan_.bytes_fetched += own ? 0 : move.bytes();
    }
    if (own && key.in_place) plan_.in_place = std::exchange(moves[i], {});
  }
  for (const Move& move : plan_.in_place) {
    if (!now_.slices->IsWhole(move.piece.slice))
      plan_.to_digest.push_back(move);
  }
  plan_.buckets = FillBuckets(moves, limits, turn);
  for (const Bucket& bucket : plan_.buckets) {
    plan_.slot_size = std::max(plan_.slot_size, RoundUp(bucket.size, 64));
  }
  plan_.key = std::move(key);
}

absl::Status Delivery::TakeStaging() {
  if (plan_.buckets.empty()) return absl::OkStatus();
  const uint64_t size =
      std::min<uint64_t>(plan_.buckets.size(), kBucketSlots) * plan_.slot_size;
  ASSIGN_OR_RETURN(now_.ring, ring_.Get(size, now_.client.location));
  now_.landing = now_.ring;
  if (plan_.bytes_fetched > 0 &&
      now_.client.location != sidecar_.device.home()) {
    ASSIGN_OR_RETURN(now_.landing, landing_.Get(size, sidecar_.device.home()));
  }
  return absl::OkStatus();
}

// The buckets that were sent have been taken, so their slots are free.
void Delivery::RequestBuckets() {
  const size_t end = std::min(plan_.buckets.size(), now_.sent + kBucketSlots);
  for (; now_.requested < end; ++now_.requested) {
    const Bucket& bucket = plan_.buckets[now_.requested];
    if (bucket.holder == now_.own) continue;
    const Lease& lease = *now_.lease;
    now_.answers.push_back(sidecar_.links.Fetch(
        FetchOf(bucket, lease.holders->sidecars[bucket.holder].id(), lease.run,
                lease.draft),
        {now_.landing, SlotOf(now_.requested), bucket.size}));
  }
}

absl::StatusOr<std::vector<Digest>> Delivery::AwaitBucket(const Bucket& bucket,
                                                          uint64_t offset) {
  std::future<v1::Fetched> answer = std::move(now_.answers.front());
  now_.answers.pop_front();
  while (answer.wait_until(After(0.05)) != std::future_status::ready) {
    if (const absl::Status expired = now_.lease->Check(); !expired.ok()) {
      const std::string delay = sidecar_.links.Delay();
      return TimedOut(
          "{}, waiting for {}", MessageOf(expired),
          delay.empty()
              ? "sidecar " +
                    Quoted(now_.lease->holders->sidecars[bucket.holder].name())
              : delay);
    }
    if (cancelled_())
      return absl::CancelledError("it disconnected during a load");
  }
  const v1::Fetched fetched = answer.get();
  if (fetched.has_failure())
    return Blame(bucket.holder, FromProto(fetched.failure()));
  ASSIGN_OR_RETURN(
      std::vector<Digest> packed,
      FromBytes<Digest>(fetched.digests(), bucket.moves.size(), "digests"));
  ASSIGN_OR_RETURN(
      const std::vector<Digest> arrived,
      DigestBucket(
          sidecar_.device, bucket.moves, now_.landing->data() + offset,
          now_.landing != now_.ring ? now_.ring->data() + offset : nullptr));
  for (size_t i = 0; i < arrived.size(); ++i) {
    if (arrived[i] == packed[i]) continue;
    return WrongBits(
        "part of tensor {} was damaged on its way from sidecar {}",
        Quoted(now_.slices->name(bucket.moves[i].piece.slice)),
        Quoted(now_.lease->holders->sidecars[bucket.holder].name()));
  }
  return packed;
}

absl::Status Delivery::CheckBucket() {
  const Lease& lease = *now_.lease;
  const Bucket& bucket = plan_.buckets[now_.checked];
  const uint64_t offset = SlotOf(now_.checked++);
  absl::StatusOr<std::vector<Digest>> digests;
  if (bucket.holder == now_.own) {
    ASSIGN_OR_RETURN(const auto pin,
                     sidecar_.store.Access(lease.run, lease.draft));
    digests = PackBucket(sidecar_.device, bucket.moves, pin->buffer->data(),
                         now_.ring->data() + offset);
  } else {
    const Clock::time_point start = Clock::now();
    digests = AwaitBucket(bucket, offset);
    transfer_seconds_ += SecondsSince(start);
  }
  RETURN_IF_ERROR(digests.status());
  for (size_t i = 0; i < bucket.moves.size(); ++i) {
    now_.slices->Expect(bucket.moves[i].piece.slice, (*digests)[i]);
  }
  return absl::OkStatus();
}

absl::Status Delivery::Share(const SharedBuffer& buffer, v1::Batch& batch) {
  auto& [ticket, message] = now_.shared[buffer.id()];
  if (ticket == nullptr) {
    ASSIGN_OR_RETURN(ticket, sidecar_.Share(buffer, message));
  }
  *batch.mutable_buffer() = message;
  return absl::OkStatus();
}

absl::Status Delivery::Next(v1::Batch& batch) {
  RETURN_IF_ERROR(now_.failure);
  RETURN_IF_ERROR(now_.lease->Check());
  if (!plan_.in_place.empty() && !std::exchange(now_.in_place_sent, true)) {
    batch.set_last(plan_.buckets.empty());
    batch.set_same_pieces(std::exchange(plan_.client_has_pieces, batch.last()));
    for (size_t i = 0; !batch.same_pieces() && i < plan_.in_place.size(); ++i) {
      *batch.add_pieces() = ToProto(plan_.in_place[i].piece);
    }
    return Share(*now_.stored, batch);
  }
  batch.set_last(now_.sent + 1 >= plan_.buckets.size());
  if (plan_.buckets.empty()) return absl::OkStatus();

  RequestBuckets();
  if (now_.checked == now_.sent) RETURN_IF_ERROR(CheckBucket());
  const Bucket& bucket = plan_.buckets[now_.sent];
  const uint64_t offset = SlotOf(now_.sent++);
  for (const Move& move : bucket.moves) {
    *batch.add_pieces() =
        ToProto(PieceInBucket(move, now_.client.shared ? offset : 0));
  }
  if (!now_.client.shared) {
    const std::byte* bytes = now_.ring->host_data() + offset;
    if (auto code = deltas_.Encode(*now_.lease, *now_.slices, bucket, bytes)) {
      batch.set_delta(*std::move(code));
    } else {
      batch.set_data(bytes, bucket.size);
    }
    return absl::OkStatus();
  }
  batch.set_lent(!batch.last());
  return Share(*now_.ring, batch);
}

absl::Status Delivery::DigestInPlace() {
  if (plan_.to_digest.empty() || std::exchange(now_.in_place_digested, true)) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const auto pin,
                   sidecar_.store.Access(now_.lease->run, now_.lease->draft));
  ASSIGN_OR_RETURN(const std::vector<Digest> digests,
                   PackBucket(sidecar_.device, plan_.to_digest,
                              pin->buffer->data(), nullptr));
  for (size_t i = 0; i < digests.size(); ++i) {
    now_.slices->Expect(plan_.to_digest[i].piece.slice, digests[i]);
  }
  return absl::OkStatus();
}

void Delivery::Overlap() {
  now_.failure.Update(DigestInPlace());
  if (now_.failure.ok() && now_.checked == now_.sent &&
      now_.checked < now_.requested) {
    now_.failure = CheckBucket();
  }
}

absl::Status Delivery::Confirm() {
  RETURN_IF_ERROR(now_.lease->Check());
  RETURN_IF_ERROR(now_.failure);
  if (plan_.in_place.empty()) return absl::OkStatus();
  return sidecar_.store.Access(now_.lease->run, now_.lease->draft).status();
}

void Delivery::End(bool succeeded) {
  // A transfer that we no longer wait for may yet land in its slot.
  if (!succeeded && now_.requested > 0) {
    ring_.Forget();
    landing_.Forget();
  }
  if (!succeeded) plan_.client_has_pieces = false;
  now_ = {};
}

}  // namespace unstick
