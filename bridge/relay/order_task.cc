#include "bridge/relay/order_task.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "bridge/fault_point.h"
#include "bridge/transport/buckets.h"
#include "proto/convert.h"

namespace unstick {

absl::StatusOr<LocalWeights> WeightsOf(const RelayParts& parts,
                                       const std::string& run, uint64_t draft,
                                       uint64_t subscription) {
  if (subscription == 0) return LocalWeights::Own(parts.store, run, draft);
  std::shared_ptr<const Copy> copy =
      parts.subscriptions.Find(subscription, draft);
  if (copy == nullptr)
    return Internal("an order names a copy that is not there");
  return LocalWeights(std::move(copy));
}

OrderTask::~OrderTask() {
  if (succeeded_) return;
  if (link_ != nullptr) link_->Close();
  for (auto& [subscription, arrival] : arrivals_)
    parts_.subscriptions.Advance(*arrival.copy, Copy::State::kGone);
}

absl::Status OrderTask::Run(ByteCounts& counts, v1::Outcome& outcome) {
  RETURN_IF_ERROR(SetUp());
  if (link_ == nullptr)
    meter_.NoteWork();  // A link has yet to map the buffers.
  RETURN_IF_ERROR(Fill(counts));
  succeeded_ = true;
  for (const auto& [subscription, arrival] : std::exchange(arrivals_, {})) {
    if (arrival.failure.ok()) {
      parts_.subscriptions.Advance(*arrival.copy, Copy::State::kWhole);
      continue;
    }
    v1::Undelivered& undelivered = *outcome.add_undelivered();
    undelivered.set_subscription(subscription);
    *undelivered.mutable_failure() = ToProto(arrival.failure);
  }
  ends_.clear();
  return absl::OkStatus();
}

absl::Status OrderTask::SetUp() {
  for (const v1::Order::Arrival& arrival : order_.arrivals()) {
    const auto layout = duties_.copies.find(arrival.subscription());
    ASSIGN_OR_RETURN(std::shared_ptr<Copy> copy,
                     parts_.subscriptions.BeginArrival(
                         order_, arrival,
                         layout != duties_.copies.end()
                             ? layout->second
                             : std::make_shared<const Holding>()));
    arrivals_[arrival.subscription()] = {std::move(copy)};
  }
  for (const Duty& duty : duties_.all) {
    DutyEnd& end = ends_.emplace_back();
    if (duty.is_source()) {
      ASSIGN_OR_RETURN(end.source,
                       WeightsOf(parts_, order_.run(), order_.draft(),
                                 duty.message.subscription()));
    } else {
      end.copy = ArrivalOf(ends_.size() - 1).copy.get();
      end.packed = end.found = std::vector<Digest>(duty.cells.extents.size());
    }
  }
  return absl::OkStatus();
}

absl::Status OrderTask::Fill(ByteCounts& counts) {
  std::vector<std::vector<bool>> sent;
  sent.reserve(ends_.size());
  for (const Duty& duty : duties_.all)
    sent.push_back(CellsToSend(duty, order_.unchanged()));
  if (link_ != nullptr) {
    const PieceRelay piece_relay = {parts_.device,      *link_, order_, duties_,
                                    parts_.bucket_size, meter_, counts};
    RETURN_IF_ERROR(
        piece_relay.Run(ParcelsOf(duties_.all, sent, duties_.steps), ends_));
  }
  for (size_t i = 0; i < ends_.size(); ++i) {
    if (ends_[i].copy == nullptr || duties_.all[i].message.has_lender())
      continue;
    RETURN_IF_ERROR(TakeUnchanged(i, sent[i]));
    Compare(i);
  }
  // Before any is borrowed, since two sidecars may lend to each other.
  for (auto& [subscription, arrival] : arrivals_) {
    parts_.subscriptions.Advance(*arrival.copy, arrival.failure.ok()
                                                    ? Copy::State::kLanded
                                                    : Copy::State::kGone);
  }
  for (size_t i = 0; i < ends_.size(); ++i) {
    if (ends_[i].copy == nullptr || !ArrivalOf(i).failure.ok()) continue;
    const v1::Duty& duty = duties_.all[i].message;
    if (duty.has_lender()) {
      RETURN_IF_ERROR(
          WithContext("cannot borrow from sidecar " +
                          Quoted(duties_.peers[duty.lender().peer()].name()),
                      Borrow(i)));
    }
    std::ranges::copy(ends_[i].found, ArrivalOf(i).copy->digests.data() +
                                          duties_.first_extent[i]);
  }
  return absl::OkStatus();
}

// A bucket at a time, so that the coordinator sees it get on.
absl::Status OrderTask::CopyCells(size_t duty, std::span<const Move> moves,
                                  const std::byte* from) {
  const Duty& of = duties_.all[duty];
  std::byte* bundle = ends_[duty].copy->buffer->data() + of.message.offset();
  for (uint64_t at = 0; at < of.cells.size; at += parts_.bucket_size) {
    if (stop_.stop_requested()) return absl::AbortedError("it was given up");
    const std::vector<Move> part = MovesInto(moves, {at, parts_.bucket_size});
    if (part.empty()) continue;
    ASSIGN_OR_RETURN(const auto digests,
                     PackBucket(parts_.device, part, from, bundle));
    AddBySlice(part, digests, ends_[duty].found);
    meter_.NoteWork();
  }
  return absl::OkStatus();
}

absl::Status OrderTask::TakeUnchanged(size_t duty,
                                      const std::vector<bool>& sent) {
  const Duty& of = duties_.all[duty];
  std::vector<Move> moves;
  std::ranges::copy_if(
      of.moves, std::back_inserter(moves),
      [&](const Move& move) { return !sent[move.piece.slice]; });
  if (moves.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const LocalWeights base,
                   WeightsOf(parts_, order_.run(), order_.base(),
                             of.message.subscription()));
  if (base.layout() != ends_[duty].copy->layout)
    return Internal("a base is laid out differently");
  for (size_t cell = 0; cell < sent.size(); ++cell) {
    if (!sent[cell])
      ends_[duty].packed[cell] =
          base.copy()->digests[duties_.first_extent[duty] + cell];
  }
  return CopyCells(duty, moves,
                   base.copy()->buffer->data() + of.message.offset());
}

void OrderTask::Compare(size_t duty) {
  const Duty& of = duties_.all[duty];
  const DutyEnd& end = ends_[duty];
  const size_t cell =
      std::ranges::mismatch(end.found, end.packed).in1 - end.found.begin();
  if (cell == end.found.size()) return;
  std::string senders;
  for (const v1::Duty::Leg& leg : of.message.legs()) {
    senders += (senders.empty() ? "" : " or ") +
               Quoted(duties_.peers[leg.from()].name());
  }
  const Tensor& tensor =
      duties_.definition->manifest.tensors()[of.cells.extents[cell].tensor];
  ArrivalOf(duty).failure.Update(
      WrongBits("part of tensor {} was damaged on its way from sidecar {}",
                Quoted(tensor.name), senders));
}

absl::Status OrderTask::Borrow(size_t duty) {
  const Duty& of = duties_.all[duty];
  const v1::Duty::Lender& lender = of.message.lender();
  const v1::Duties::Peer& peer = duties_.peers[lender.peer()];
  v1::LoanRequest request;
  request.set_run(order_.run());
  request.set_draft(order_.draft());
  request.set_subscription(lender.subscription());
  if (lender.arriving()) request.set_round(order_.round());
  // The coordinator stops it if the round does not get on.
  const auto borrow = [&](const Loans::Loan* earlier) {
    absl::StatusOr<Loans::Loan> loan;
    while (absl::IsUnavailable(
        (loan = parts_.loans.Borrow(peer, request, earlier)).status())) {
      if (stop_.stop_requested()) break;
      std::this_thread::sleep_for(std::chrono::milliseconds(3));
    }
    return loan;
  };
  ASSIGN_OR_RETURN(const Loans::Loan loan, borrow(nullptr));
  FaultPoint("relay.borrowing");
  RETURN_IF_ERROR(CopyCells(duty, of.moves_from, loan.buffer->data()));
  return borrow(&loan).status();
}

}  // namespace unstick
