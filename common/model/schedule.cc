#include "model/schedule.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <utility>

#include "base/text.h"
#include "model/cells.h"
#include "model/work_limits.h"

namespace unstick {
namespace {

// The last host of a chain starts late by a piece for each hop, so this keeps
// that near a sixty-fourth of the transfer.
constexpr uint64_t kStepsPerHop = 64;
// Below this, or a thirty-second of a bucket, a piece costs more than it saves.
constexpr uint64_t kSmallestPiece = 256 << 10;

uint64_t DivideUp(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

using Numbers = std::vector<uint32_t>;

class Planner {
 public:
  Planner(const Manifest& manifest, std::span<const Source> sources,
          std::span<const Receiver> receivers)
      : manifest_(manifest),
        sources_(sources),
        receivers_(receivers),
        given_(sources.size()) {
    schedule_.sizes.resize(receivers.size());
    schedule_.whole.resize(receivers.size(), true);
    for (const Source& source : sources) sending_only_[source.site.host];
    for (const Receiver& receiver : receivers)
      sending_only_.erase(receiver.site.host);
    size_t count = 0;
    for (auto& [host, number] : sending_only_) number = count++;
  }

  absl::StatusOr<Schedule> Plan(uint64_t bucket_size) && {
    const std::vector<std::vector<Claim>> claims = ClaimsByTensor();
    // Cells are counted before any is stored: too many would take gigabytes.
    uint64_t count = 0;
    RETURN_IF_ERROR(ForAllCells(
        claims, [&](size_t, const Box&, auto) { return CheckCells(++count); }));
    RETURN_IF_ERROR(
        ForAllCells(claims, std::bind_front(&Planner::AddCell, this)));
    for (const auto& [key, number] : bundle_of_) {
      Bundle& bundle = schedule_.bundles[number];
      bundle.cells = LayOut(manifest_, std::move(bundle.cells.extents));
    }
    for (size_t i = 0; i < schedule_.bundles.size(); ++i) {
      AddStops(schedule_.bundles[i], *receivers_of_[i]);
    }
    CutIntoPieces(bucket_size);
    return std::move(schedule_);
  }

 private:
  // Receivers that take a cell from one source, and who that may be.
  struct Audience {
    Numbers receivers = {};
    Numbers candidates = {};
    std::map<uint32_t, size_t> bundles = {};  // By source.
  };

  // Wants come first, so that tensors which nobody wants stay empty.
  std::vector<std::vector<Claim>> ClaimsByTensor() {
    std::vector<std::vector<Claim>> claims(manifest_.tensors().size());
    std::map<const Holding*, uint32_t> numbers;
    for (uint32_t i = 0; i < receivers_.size(); ++i) {
      const Holding* slices = receivers_[i].slices;
      const auto [entry, is_new] = numbers.emplace(slices, alike_.size());
      if (is_new) {
        alike_.emplace_back();
        for (const Extent& extent : slices->extents) {
          claims[extent.tensor].push_back({&extent, entry->second, true});
        }
      }
      alike_[entry->second].push_back(i);
    }
    for (uint32_t i = 0; i < sources_.size(); ++i) {
      for (const Extent& extent : sources_[i].holding->extents) {
        std::vector<Claim>& of_tensor = claims[extent.tensor];
        if (!of_tensor.empty()) of_tensor.push_back({&extent, i, false});
      }
    }
    return claims;
  }

  static absl::Status CheckCells(uint64_t count) {
    return CheckCount(count, "cells of one schedule", kMaxCellsPerSchedule);
  }

  absl::Status ForAllCells(const std::vector<std::vector<Claim>>& claims,
                           const auto& on_cell) const {
    uint64_t work = 0;
    for (size_t tensor = 0; tensor < claims.size(); ++tensor) {
      RETURN_IF_ERROR(ForEachCell(
          manifest_.tensors()[tensor].shape, claims[tensor], work,
          [&](const Box& cell, std::span<const Claim* const> having) {
            return on_cell(tensor, cell, having);
          }));
    }
    return absl::OkStatus();
  }

  absl::Status AddCell(size_t tensor, const Box& cell,
                       std::span<const Claim* const> claims) {
    std::pair<Numbers, Numbers> key;  // Who holds it, and who wants it.
    for (const Claim* claim : claims) {
      Numbers& side = claim->wants ? key.second : key.first;
      if (side.empty() || side.back() != claim->who) side.push_back(claim->who);
    }
    const Tensor& of = manifest_.tensors()[tensor];
    if (key.first.empty()) {
      return NotFound("no sidecar has all of tensor {}", Quoted(of.name));
    }
    const auto [entry, is_new] = audiences_.try_emplace(key);
    if (is_new) entry->second = AudiencesOf(key.first, key.second);

    const uint64_t count = ElementCount(cell.extent);
    for (Audience& audience : entry->second) {
      const uint32_t source = std::ranges::min(
          audience.candidates, {}, [&](uint32_t i) { return given_[i]; });
      given_[source] += count * SizeOf(of.served_dtype());
      Bundle& bundle = BundleOf(audience, source);
      bundle.cells.extents.push_back(count == ElementCount(of.shape)
                                         ? Extent{tensor, WholeTensor(of.shape)}
                                         : Extent{tensor, cell, 0});
      bundle.origins.push_back((*std::ranges::find_if(claims, [&](auto* claim) {
                                 return !claim->wants && claim->who == source;
                               }))->extent);
      ++cells_;
    }
    return CheckCells(cells_);
  }

  std::vector<Audience> AudiencesOf(const Numbers& holders,
                                    const Numbers& wants) {
    const auto find = [&](const auto& test) {
      return std::ranges::find_if(
          holders, [&](uint32_t i) { return test(sources_[i].site); });
    };
    Audience far = {.candidates = BestToSend(holders)};
    std::map<uint32_t, Numbers> near;  // By source.
    for (const uint32_t want : wants) {
      for (const uint32_t receiver : alike_[want]) {
        const Site& at = receivers_[receiver].site;
        const auto lender =
            find([&](const Site& site) { return site.host == at.host; });
        if (find([&](const Site& site) {
              return site.sidecar == at.sidecar && site.subscription == 0;
            }) != holders.end()) {
          schedule_.whole[receiver] = false;
        } else if (lender != holders.end()) {
          near[*lender].push_back(receiver);
        } else {
          far.receivers.push_back(receiver);
        }
      }
    }
    std::vector<Audience> audiences;
    if (!far.receivers.empty()) audiences.push_back(std::move(far));
    for (auto& [source, receivers] : near) {
      audiences.push_back({std::move(receivers), {source}});
    }
    return audiences;
  }

  // Replicas among the trainers share the work. One fellow is enough.
  Numbers BestToSend(const Numbers& holders) const {
    const auto cost = [&](uint32_t i) {
      return std::pair(sources_[i].avoided, sources_[i].site.subscription == 0);
    };
    const uint32_t best = std::ranges::min(holders, {}, cost);
    if (sources_[best].site.subscription != 0) return {best};
    Numbers equals;
    std::ranges::copy_if(holders, std::back_inserter(equals),
                         [&](uint32_t i) { return cost(i) == cost(best); });
    return equals;
  }

  Bundle& BundleOf(Audience& audience, uint32_t source) {
    const auto [known, is_new] = audience.bundles.try_emplace(source);
    if (is_new) {
      const auto [entry, is_first] = bundle_of_.try_emplace(
          {source, audience.receivers}, schedule_.bundles.size());
      known->second = entry->second;
      if (is_first) {
        schedule_.bundles.emplace_back().source = source;
        receivers_of_.push_back(&entry->first.second);
      }
    }
    return schedule_.bundles[known->second];
  }

  // Chains start at the host after the source's, so that hosts which both hold
  // and want all send alike, as in a ring. Hosts that only send start theirs at
  // even distances, or they would all flood one receiver.
  void AddStops(Bundle& bundle, const Numbers& receivers) {
    const Site& source = sources_[bundle.source].site;
    std::map<std::pair<bool, size_t>, Numbers> by_host;
    for (const uint32_t receiver : receivers) {
      const size_t host = receivers_[receiver].site.host;
      by_host[{host < source.host, host}].push_back(receiver);
    }
    const auto stop_at = [&](uint32_t receiver) {
      uint64_t& size = schedule_.sizes[receiver];
      return Bundle::Stop{receiver,
                          std::exchange(size, size + bundle.cells.size)};
    };
    const auto landed = [&](uint32_t receiver) -> uint64_t& {
      return landed_[receivers_[receiver].site.sidecar];
    };
    std::vector<std::pair<std::pair<bool, size_t>, Numbers>> hosts(
        by_host.begin(), by_host.end());
    if (sending_only_.contains(source.host)) {
      const size_t first =
          sending_only_[source.host] * hosts.size() / sending_only_.size();
      std::rotate(hosts.begin(), hosts.begin() + static_cast<ptrdiff_t>(first),
                  hosts.end());
    }
    for (auto& [place, on_host] : hosts) {
      std::optional<size_t> lender;
      if (place.second != source.host) {
        const auto landing = std::ranges::min_element(on_host, {}, landed);
        landed(*landing) += bundle.cells.size;
        lender = bundle.chain.size();
        bundle.chain.push_back(stop_at(*landing));
        on_host.erase(landing);
      }
      for (const uint32_t receiver : on_host) {
        bundle.mapped.emplace_back(stop_at(receiver)).lender = lender;
      }
    }
  }

  void CutIntoPieces(uint64_t bucket_size) {
    std::map<size_t, uint64_t> packed;
    uint64_t& steps = schedule_.steps;
    for (const Bundle& bundle : schedule_.bundles) {
      if (bundle.chain.empty()) continue;
      uint64_t& bytes = packed[sources_[bundle.source].site.sidecar];
      bytes += bundle.cells.size;
      steps = std::max({steps, kStepsPerHop * bundle.chain.size(),
                        DivideUp(bytes, bucket_size)});
    }
    for (const auto& [sidecar, bytes] : landed_) {
      steps = std::max(steps, DivideUp(bytes, bucket_size));
    }
    const uint64_t smallest =
        std::min(bucket_size, std::max(kSmallestPiece, bucket_size / 32));
    for (Bundle& bundle : schedule_.bundles) {
      const uint64_t size = bundle.cells.size;
      bundle.piece_size =
          RoundUp(std::clamp(smallest, DivideUp(size, steps), size), 64);
    }
  }

  const Manifest& manifest_;
  const std::span<const Source> sources_;
  const std::span<const Receiver> receivers_;
  std::map<size_t, size_t>
      sending_only_;            // Hosts, and their numbers among such.
  std::vector<Numbers> alike_;  // The receivers of each set of slices.
  std::map<std::pair<Numbers, Numbers>, std::vector<Audience>> audiences_;
  std::map<std::pair<uint32_t, Numbers>, size_t> bundle_of_;
  std::vector<const Numbers*> receivers_of_;  // For each bundle.
  std::vector<uint64_t> given_;               // Bytes, for each source.
  std::map<size_t, uint64_t> landed_;         // Bytes, by sidecar.
  uint64_t cells_ = 0;
  Schedule schedule_;
};

}  // namespace

absl::StatusOr<Schedule> PlanSchedule(const Manifest& manifest,
                                      std::span<const Source> sources,
                                      std::span<const Receiver> receivers,
                                      uint64_t bucket_size) {
  return Planner(manifest, sources, receivers).Plan(bucket_size);
}

std::vector<Path> PathsOf(const Bundle& bundle) {
  if (bundle.chain.empty()) return {};
  std::vector<size_t> stops(bundle.chain.size());
  std::iota(stops.begin(), stops.end(), 0);
  if (stops.size() == 1 || bundle.cells.size <= bundle.piece_size) {
    return {{0, 1, stops}};
  }
  return {{0, 2, stops}, {1, 2, {stops.rbegin(), stops.rend()}}};
}

void Append(const Holding& cells, uint64_t offset, Holding& copy) {
  for (const Extent& cell : cells.extents) {
    copy.extents.emplace_back(cell).offset += offset;
  }
  copy.size = std::max(copy.size, offset + cells.size);
}

Holding CopyOf(const Schedule& schedule, size_t receiver) {
  Holding copy;
  for (const Bundle& bundle : schedule.bundles) {
    for (const auto* stops : {&bundle.chain, &bundle.mapped}) {
      for (const Bundle::Stop& stop : *stops) {
        if (stop.receiver == receiver) Append(bundle.cells, stop.offset, copy);
      }
    }
  }
  return copy;
}

}  // namespace unstick
