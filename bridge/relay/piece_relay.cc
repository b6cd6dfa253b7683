#include "bridge/relay/piece_relay.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "bridge/fault_point.h"
#include "bridge/transport/buckets.h"

namespace unstick {
namespace {

// Groups of one queue that are under way. Gloo tells the sender of each
// receive, and that word may have to wait behind pieces that go the other way.
constexpr size_t kGroupsAhead = 16;
constexpr size_t kGroupsAheadInLockstep = 2;
// For each leg that starts here. A slow peer then holds up no other.
constexpr uint64_t kLeastSlots = kGroupsAheadInLockstep;
constexpr uint64_t kMostSlots = 4;

uint64_t BytesOf(const Parcel& parcel) {
  uint64_t bytes = 0;
  for (const ByteRange& range : parcel.ranges) bytes += range.size;
  return bytes;
}

std::vector<Move> MovesOf(const Parcel& parcel, std::span<const Move> all) {
  std::vector<Move> moves;
  for (const ByteRange& range : parcel.ranges) {
    const std::vector<Move> part = MovesInto(all, range);
    moves.insert(moves.end(), part.begin(), part.end());
  }
  return moves;
}

class Carrier {
 public:
  Carrier(const PieceRelay& piece_relay, std::span<const Parcel> parcels,
          std::span<DutyEnd> ends)
      : piece_relay_(piece_relay),
        parcels_(parcels),
        ends_(ends),
        arrived_(parcels.size()) {}

  absl::Status Run() {
    RETURN_IF_ERROR(TakeStaging());
    for (HandoverQueue& groups : QueuesOf(piece_relay_.duties.all, parcels_,
                                          piece_relay_.link.in_lockstep())) {
      queues_.push_back({std::move(groups)});
    }
    RETURN_IF_ERROR(BeginWhatIsReady());
    while (!under_way_.empty()) {
      // The coordinator has the link closed if the round does not get on.
      ASSIGN_OR_RETURN(const auto id, piece_relay_.link.NextDone(After(60)));
      if (!id) continue;
      const auto [queue, group] = under_way_.at(*id);
      under_way_.erase(*id);
      --queue->under_way;
      for (const Handover& one : *group) Count(one);
      // A piece is passed on first, and checked while it is on its way.
      RETURN_IF_ERROR(BeginWhatIsReady());
      for (const Handover& one : *group) {
        if (!one.send) RETURN_IF_ERROR(Check(parcels_[one.parcel]));
      }
      piece_relay_.meter.NoteWork();
    }
    return absl::OkStatus();
  }

 private:
  struct Queue {
    HandoverQueue groups;
    size_t next = 0;
    size_t under_way = 0;
  };
  struct Leg {
    uint64_t digests_at = 0;
    // The rest is for one that starts here. The two counts are of pieces.
    uint64_t slots_at = 0;
    uint64_t packed = 0;
    uint64_t sent = 0;
    std::vector<Digest> digests = {};
  };

  const Duty& DutyOf(const Parcel& parcel) const {
    return piece_relay_.duties.all[parcel.duty];
  }
  const v1::Duty::Leg& WayOf(const Parcel& parcel) const {
    return DutyOf(parcel).message.legs(parcel.leg);
  }
  Leg& LegOf(const Parcel& parcel) { return legs_[{parcel.duty, parcel.leg}]; }
  uint64_t DigestBytes(const Parcel& parcel) const {
    return DutyOf(parcel).cells.extents.size() * sizeof(Digest);
  }

  absl::Status TakeStaging() {
    uint64_t digest_bytes = 0;
    for (const Parcel& parcel : parcels_) {
      if (!parcel.ranges.empty()) continue;  // Each leg has one without.
      Leg& leg = LegOf(parcel);
      leg.digests_at =
          std::exchange(digest_bytes, digest_bytes + DigestBytes(parcel));
      if (!DutyOf(parcel).is_source()) continue;
      leg.slots_at = std::exchange(
          row_bytes_, row_bytes_ + DutyOf(parcel).message.piece_size());
      leg.digests.resize(DutyOf(parcel).cells.extents.size());
    }
    ASSIGN_OR_RETURN(digests_, piece_relay_.link.digests().Get(
                                   digest_bytes, Location::kHost));
    if (row_bytes_ == 0) return absl::OkStatus();
    rows_ = std::clamp(2 * piece_relay_.bucket_size / row_bytes_, kLeastSlots,
                       kMostSlots);
    ASSIGN_OR_RETURN(slots_,
                     piece_relay_.link.slots().Get(rows_ * row_bytes_,
                                                   piece_relay_.device.home()));
    return absl::OkStatus();
  }

  bool IsReady(const Handover& handover) {
    const Parcel& parcel = parcels_[handover.parcel];
    if (!handover.send || piece_relay_.link.in_lockstep()) return true;
    if (WayOf(parcel).has_from()) return arrived_[handover.parcel];
    return parcel.ranges.empty() ||
           LegOf(parcel).packed - LegOf(parcel).sent < rows_;
  }

  absl::Status BeginWhatIsReady() {
    const size_t most =
        piece_relay_.link.in_lockstep() ? kGroupsAheadInLockstep : kGroupsAhead;
    const auto is_ready = [&](const Handover& one) { return IsReady(one); };
    for (Queue& queue : queues_) {
      while (queue.next < queue.groups.size() && queue.under_way < most &&
             std::ranges::all_of(queue.groups[queue.next], is_ready)) {
        const HandoverGroup& group = queue.groups[queue.next++];
        std::vector<Link::Transfer> transfers;
        for (const Handover& one : group)
          RETURN_IF_ERROR(AddTransfers(one, transfers));
        ++queue.under_way;
        under_way_[++last_id_] = {&queue, &group};
        piece_relay_.link.Carry(last_id_, transfers);
      }
    }
    return absl::OkStatus();
  }

  absl::Status AddTransfers(const Handover& handover,
                            std::vector<Link::Transfer>& transfers) {
    const Parcel& parcel = parcels_[handover.parcel];
    const Duty& duty = DutyOf(parcel);
    const bool send = handover.send;
    const uint32_t rank = piece_relay_.order.ranks(
        static_cast<int>(send ? WayOf(parcel).to() : WayOf(parcel).from()));
    Leg& leg = LegOf(parcel);
    if (parcel.ranges.empty()) {
      if (duty.is_source()) {
        RETURN_IF_ERROR(
            Source(parcel).status());  // It was the version all along.
        std::memcpy(digests_->host_data() + leg.digests_at, leg.digests.data(),
                    DigestBytes(parcel));
      }
      transfers.push_back(
          {send, rank, digests_, leg.digests_at, DigestBytes(parcel)});
      return absl::OkStatus();
    }
    uint64_t start = duty.message.offset() + parcel.start;
    if (duty.is_source()) {
      start = leg.packed++ % rows_ * row_bytes_ + leg.slots_at;
      RETURN_IF_ERROR(Pack(parcel, slots_->data() + start, leg.digests));
    } else if (send) {
      FaultPoint("relay.passing");
    }
    for (const ByteRange& range : parcel.ranges) {
      transfers.push_back(
          {send, rank,
           duty.is_source() ? slots_ : ends_[parcel.duty].copy->buffer,
           start + (range.offset - parcel.start), range.size});
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::shared_ptr<const SharedBuffer>> Source(
      const Parcel& parcel) const {
    const std::optional<LocalWeights>& source = ends_[parcel.duty].source;
    if (!source) return Internal("a duty has no source");
    return source->Access();
  }

  absl::Status Pack(const Parcel& parcel, std::byte* slot,
                    std::span<Digest> of_cells) {
    std::vector<Move> moves = MovesOf(parcel, DutyOf(parcel).moves_from);
    for (Move& move : moves) move.bucket_offset -= parcel.start;
    ASSIGN_OR_RETURN(const auto buffer, Source(parcel));
    ASSIGN_OR_RETURN(const auto digests, PackBucket(piece_relay_.device, moves,
                                                    buffer->data(), slot));
    AddBySlice(moves, digests, of_cells);
    return absl::OkStatus();
  }

  void Count(const Handover& handover) {
    const Parcel& parcel = parcels_[handover.parcel];
    const v1::Duty::Leg& way = WayOf(parcel);
    const uint64_t bytes = BytesOf(parcel);
    (handover.send ? piece_relay_.counts.sent : piece_relay_.counts.received) +=
        bytes;
    if (!handover.send) {
      arrived_[handover.parcel] = true;
      if (way.has_to()) piece_relay_.meter.NoteAtHand(way.to(), bytes);
    } else if (way.has_from()) {
      piece_relay_.meter.NotePassedOn(way.to(), bytes);
    } else if (!parcel.ranges.empty()) {
      ++LegOf(parcel).sent;
    }
  }

  absl::Status Check(const Parcel& parcel) {
    DutyEnd& end = ends_[parcel.duty];
    if (parcel.ranges.empty()) {
      std::vector<Digest> packed(end.packed.size());
      std::memcpy(packed.data(),
                  digests_->host_data() + LegOf(parcel).digests_at,
                  DigestBytes(parcel));
      for (size_t i = 0; i < packed.size(); ++i)
        end.packed[i].Add(packed[i].value());
      return absl::OkStatus();
    }
    const std::vector<Move> moves = MovesOf(parcel, DutyOf(parcel).moves);
    const std::byte* bundle =
        end.copy->buffer->data() + DutyOf(parcel).message.offset();
    ASSIGN_OR_RETURN(const auto digests,
                     DigestBucket(piece_relay_.device, moves, bundle, nullptr));
    AddBySlice(moves, digests, end.found);
    return absl::OkStatus();
  }

  const PieceRelay& piece_relay_;
  const std::span<const Parcel> parcels_;
  const std::span<DutyEnd> ends_;
  std::vector<bool> arrived_;  // For each parcel.
  std::map<std::pair<size_t, int>, Leg> legs_;
  std::vector<Queue> queues_;
  std::map<uint64_t, std::pair<Queue*, const HandoverGroup*>> under_way_;
  uint64_t last_id_ = 0;

  std::shared_ptr<SharedBuffer> digests_;
  // Rows, each with a slot for every leg that starts here.
  std::shared_ptr<SharedBuffer> slots_;
  uint64_t rows_ = 0;
  uint64_t row_bytes_ = 0;
};

}  // namespace

absl::Status PieceRelay::Run(std::span<const Parcel> parcels,
                             std::span<DutyEnd> ends) const {
  return parcels.empty() ? absl::OkStatus()
                         : Carrier(*this, parcels, ends).Run();
}

}  // namespace unstick
