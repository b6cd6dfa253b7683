#include "bridge/rounds/compiled_schedule.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <deque>
#include <limits>
#include <utility>

#include "proto/convert_cluster.h"

namespace unstick {
namespace {

void DescribeOrigins(const Bundle& bundle, v1::Duty::Lender& lender) {
  absl::flat_hash_set<const Extent*> seen;
  Holding origins;
  for (const Extent* origin : bundle.origins) {
    if (!seen.insert(origin).second) continue;
    origins.extents.push_back(*origin);
    lender.add_offsets(origin->offset);
  }
  lender.set_extents(Serialized(origins));
}

class DutyWriter {
 public:
  explicit DutyWriter(CompiledSchedule& compiled) : compiled_(compiled) {}

  void Write() {
    for (const ScheduleRequest::To& to : compiled_.request.receivers)
      compiled_.parts[to.id.member];
    for (bundle_ = 0; bundle_ < compiled_.schedule.bundles.size(); ++bundle_) {
      const Bundle& bundle = compiled_.schedule.bundles[bundle_];
      cells_ = Serialized(bundle.cells);
      WriteChain(bundle);
      WriteMapped(bundle);
    }
    for (auto& [id, part] : compiled_.parts) {
      part.duties.set_steps(compiled_.schedule.steps);
      compiled_.involved.insert(id);
    }
  }

 private:
  const SubscriptionId& SourceOf(const Bundle& bundle) const {
    return compiled_.request.sources[bundle.source].id;
  }
  const SubscriptionId& At(const Bundle::Stop& stop) const {
    return compiled_.request.receivers[stop.receiver].id;
  }

  v1::Duty& AddDuty(const SubscriptionId& id, uint64_t offset) {
    v1::Duty& duty = *compiled_.parts[id.member].duties.add_duties();
    duty.set_bundle(bundle_);
    duty.set_cells(cells_);
    duty.set_piece_size(compiled_.schedule.bundles[bundle_].piece_size);
    duty.set_subscription(id.number);
    duty.set_offset(offset);
    return duty;
  }

  // The number by which `own` knows `other`.
  uint32_t Peer(const std::string& own, const std::string& other) {
    CompiledSchedule::Part& part = compiled_.parts[own];
    const size_t number =
        std::ranges::find(part.peers, other) - part.peers.begin();
    if (number == part.peers.size()) {
      part.peers.push_back(other);
      part.duties.add_peers()->set_name(
          compiled_.request.members.at(other).name);
      compiled_.involved.insert(other);
    }
    return number;
  }

  void WriteChain(const Bundle& bundle) {
    if (bundle.chain.empty()) return;
    v1::Duty& at_source = AddDuty(SourceOf(bundle), 0);
    std::vector<v1::Duty*> at_stops;
    at_stops.reserve(bundle.chain.size());
    for (const Bundle::Stop& stop : bundle.chain)
      at_stops.push_back(&AddDuty(At(stop), stop.offset));
    for (const Path& path : PathsOf(bundle)) {
      const auto add_leg = [&](v1::Duty& duty, uint32_t hop) {
        v1::Duty::Leg* leg = duty.add_legs();
        leg->set_first(path.first);
        leg->set_every(path.every);
        leg->set_hop(hop);
        return leg;
      };
      v1::Duty::Leg* leg = add_leg(at_source, 0);
      std::string sender = SourceOf(bundle).member;
      for (const size_t stop : path.stops) {
        const std::string& receiver = At(bundle.chain[stop]).member;
        leg->set_to(Peer(sender, receiver));
        leg = add_leg(*at_stops[stop], leg->hop() + 1);
        leg->set_from(Peer(receiver, sender));
        compiled_.linked.insert({sender, receiver});
        compiled_.parts[receiver].supplier = std::exchange(sender, receiver);
      }
    }
  }

  void WriteMapped(const Bundle& bundle) {
    for (const Bundle::Stop& stop : bundle.mapped) {
      const std::string& own = At(stop).member;
      const SubscriptionId& from =
          stop.lender ? At(bundle.chain[*stop.lender]) : SourceOf(bundle);
      v1::Duty::Lender& lender =
          *AddDuty(At(stop), stop.offset).mutable_lender();
      lender.set_peer(Peer(own, from.member));
      lender.set_subscription(from.number);
      lender.set_arriving(stop.lender.has_value());
      if (stop.lender) {
        lender.add_offsets(bundle.chain[*stop.lender].offset);
      } else {
        DescribeOrigins(bundle, lender);
      }
      CompiledSchedule::Part& part = compiled_.parts[own];
      if (part.supplier.empty()) part.supplier = from.member;
      if (from.member == own) continue;
      v1::Duties::Peer& peer =
          *part.duties.mutable_peers(static_cast<int>(lender.peer()));
      peer.set_socket(compiled_.request.members.at(from.member).socket);
      peer.set_loan_key(compiled_.request.members.at(from.member).loan_key);
    }
  }

  CompiledSchedule& compiled_;
  size_t bundle_ = 0;
  std::string cells_;
};

// Hosts are numbered by name, which tends to keep a chain within a rack.
std::map<std::string, Site> SitesOf(const ScheduleRequest& request) {
  std::map<std::string, size_t> hosts;
  for (const auto& [id, member] : request.members) hosts[member.host];
  size_t count = 0;
  for (auto& [host, number] : hosts) number = count++;
  std::map<std::string, Site> sites;
  for (const auto& [id, member] : request.members)
    sites.emplace(id, Site{sites.size(), hosts[member.host]});
  return sites;
}

}  // namespace

absl::StatusOr<std::unique_ptr<CompiledSchedule>> Compile(
    ScheduleRequest request, const EarlierSchedules& earlier) {
  const Manifest& manifest = request.placed->plan->definition->manifest;
  const std::map<std::string, Site> sites = SitesOf(request);
  const auto site_of = [&](const SubscriptionId& id) {
    Site site = sites.at(id.member);
    site.subscription = id.number;
    return site;
  };
  std::deque<Holding> copies;
  std::vector<Source> sources;
  sources.reserve(request.sources.size());
  for (const ScheduleRequest::From& from : request.sources) {
    sources.push_back(
        {site_of(from.id),
         from.id.number == 0
             ? &request.placed->placement.holdings[from.position]
             : &copies.emplace_back(
                   CopyOf(earlier.at(from.schedule)->schedule, from.position)),
         from.avoided});
  }
  std::map<const std::string*, Holding> slices;
  std::vector<Receiver> receivers;
  for (const ScheduleRequest::To& to : request.receivers) {
    const auto [entry, is_new] = slices.try_emplace(to.slices.get());
    if (is_new) {
      ASSIGN_OR_RETURN(entry->second, ParseHolding(*to.slices, manifest));
    }
    receivers.push_back({site_of(to.id), &entry->second});
  }
  uint64_t bucket_size = std::numeric_limits<uint64_t>::max();
  for (const auto& [id, member] : request.members)
    bucket_size = std::min(bucket_size, member.bucket_size);

  auto compiled = std::make_unique<CompiledSchedule>();
  ASSIGN_OR_RETURN(compiled->schedule,
                   PlanSchedule(manifest, sources, receivers, bucket_size));
  compiled->request = std::move(request);
  DutyWriter(*compiled).Write();
  for (Bundle& bundle : compiled->schedule.bundles)
    bundle.origins = std::vector<const Extent*>();
  return compiled;
}

}  // namespace unstick
