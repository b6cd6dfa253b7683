#include "bridge/relay/traffic.h"

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

namespace unstick {
namespace {

// A cell reaches to the start of the next, with its padding.
uint64_t EndOfCell(const Holding& cells, size_t i) {
  return i + 1 < cells.extents.size() ? cells.extents[i + 1].offset
                                      : cells.size;
}

// By piece.
std::map<uint64_t, std::vector<ByteRange>> RangesOf(
    const Duty& duty, const std::vector<bool>& sent) {
  const uint64_t piece_size = duty.message.piece_size();
  std::map<uint64_t, std::vector<ByteRange>> pieces;
  for (size_t i = 0; i < sent.size(); ++i) {
    const uint64_t end = EndOfCell(duty.cells, i);
    for (uint64_t at = duty.cells.extents[i].offset; sent[i] && at < end;) {
      const uint64_t size = std::min(end - at, piece_size - at % piece_size);
      std::vector<ByteRange>& ranges = pieces[at / piece_size];
      if (ranges.empty() || ranges.back().offset + ranges.back().size != at)
        ranges.push_back({at, 0});
      ranges.back().size += size;
      at += size;
    }
  }
  return pieces;
}

}  // namespace

std::vector<bool> CellsToSend(const Duty& duty, std::string_view unchanged) {
  // A shorter gap costs less than another transfer would.
  const uint64_t shortest_gap = duty.message.piece_size() / 16;
  const std::vector<Extent>& cells = duty.cells.extents;
  std::vector<bool> sent(cells.size());
  std::optional<size_t> last;
  for (size_t i = 0; i < cells.size(); ++i) {
    const size_t tensor = cells[i].tensor;
    if (tensor / 8 < unchanged.size() &&
        (unchanged[tensor / 8] >> tensor % 8 & 1) != 0)
      continue;
    const bool bridged =
        last && cells[i].offset - EndOfCell(duty.cells, *last) < shortest_gap;
    for (size_t cell = bridged ? *last : i; cell <= i; ++cell)
      sent[cell] = true;
    last = i;
  }
  return sent;
}

std::vector<Parcel> ParcelsOf(std::span<const Duty> duties,
                              std::span<const std::vector<bool>> sent,
                              uint64_t steps) {
  std::vector<Parcel> parcels;
  for (size_t i = 0; i < duties.size(); ++i) {
    const v1::Duty& duty = duties[i].message;
    if (duty.legs().empty()) continue;
    const auto pieces = RangesOf(duties[i], sent[i]);
    for (int number = 0; number < duty.legs_size(); ++number) {
      const v1::Duty::Leg& leg = duty.legs(number);
      const size_t before = parcels.size();
      for (const auto& [piece, ranges] : pieces) {
        if (piece % leg.every() != leg.first()) continue;
        const uint64_t start = piece * duty.piece_size();
        const auto step = static_cast<uint64_t>(Uint128{start} * steps /
                                                duties[i].cells.size);
        parcels.push_back({i, number, step + leg.hop(), start, ranges});
      }
      if (parcels.size() > before)
        parcels.push_back({i, number, parcels.back().step});
    }
  }
  std::ranges::stable_sort(parcels, {}, [&](const Parcel& parcel) {
    const v1::Duty& duty = duties[parcel.duty].message;
    return std::tuple(parcel.step, duty.bundle(),
                      duty.legs(parcel.leg).first());
  });
  return parcels;
}

std::vector<HandoverQueue> QueuesOf(std::span<const Duty> duties,
                                    std::span<const Parcel> parcels,
                                    bool in_lockstep) {
  std::map<uint64_t, HandoverGroup> by_step;
  std::map<std::pair<bool, uint32_t>, HandoverQueue> by_peer;
  for (size_t i = 0; i < parcels.size(); ++i) {
    const v1::Duty::Leg& leg =
        duties[parcels[i].duty].message.legs(parcels[i].leg);
    const auto add = [&](bool send, uint32_t peer, uint64_t step) {
      (in_lockstep ? by_step[step] : by_peer[{send, peer}].emplace_back())
          .push_back({i, send});
    };
    if (leg.has_from()) add(false, leg.from(), parcels[i].step - 1);
    if (leg.has_to()) add(true, leg.to(), parcels[i].step);
  }
  std::vector<HandoverQueue> queues(in_lockstep ? 1 : 0);
  for (auto& [step, group] : by_step) queues[0].push_back(std::move(group));
  for (auto& [way, queue] : by_peer) queues.push_back(std::move(queue));
  return queues;
}

}  // namespace unstick
