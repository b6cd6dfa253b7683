#include "bridge/coordinator/holdings.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace unstick {

Holdings::Holdings(const std::string& run, Cluster& cluster)
    : cluster_(cluster) {
  retain_.set_run(run);
  retain_.set_revision(cluster.NextNumber());
}

uint64_t Holdings::OpenDraft(std::shared_ptr<const Placed> placed) {
  open_ = std::move(placed);
  for (const v1::Holder& holder : open_->holders) told_.insert(holder.id());
  // Its holders learn of it with their ranks' answers.
  retain_.set_open(cluster_.NextNumber());
  retain_.set_revision(retain_.open());
  return retain_.open();
}

void Holdings::DiscardDraft() {
  open_ = nullptr;
  retain_.clear_open();
  Announce();
}

void Holdings::InstallDraft(const v1::Version& record, std::string digests) {
  const uint64_t draft = retain_.open();
  held_[draft] = {draft, record, open_,
                  std::make_shared<const std::string>(std::move(digests)),
                  NumberOf(open_->plan->definition)};
  held_[draft].record.set_weights_held(true);
  retain_.set_current(draft);
  *retain_.mutable_label() = LabelOf(record);
  // Its holders learn of it with their ranks' verdicts.
  for (const v1::Holder& holder : open_->holders) told_.erase(holder.id());
  DiscardDraft();
}

uint64_t Holdings::NumberOf(
    const std::shared_ptr<const Definition>& definition) {
  if (std::exchange(definition_, definition).lock() != definition)
    definition_number_ = cluster_.NextNumber();
  return definition_number_;
}

v1::WeightsLabel Holdings::LabelOf(const v1::Version& record) const {
  v1::WeightsLabel label;
  label.set_ledger_id(cluster_.ledger_id());
  label.set_run(record.run());
  label.set_number(record.number());
  label.set_digest(record.digest());
  return label;
}

uint64_t Holdings::BeginRestore() {
  const uint64_t draft = cluster_.NextNumber();
  restoring_.insert(draft);
  Announce();
  return draft;
}

void Holdings::OrderRestore(const std::string& member,
                            const v1::Restore& order) {
  readers_[order.draft()].insert(member);
  told_.insert(member);
  Remind(member);
  v1::AttendResponse message;
  *message.mutable_restore() = order;
  cluster_.Post(member, std::move(message));
}

void Holdings::InstallRestored(HeldVersion version, bool current) {
  version.record.set_weights_held(true);
  version.definition_number = NumberOf(version.placed->plan->definition);
  held_.try_emplace(version.draft, version).first->second.placed =
      version.placed;
  if (!current || retain_.current() == version.draft) return;
  retain_.set_current(version.draft);
  retain_.clear_label();
  Announce();
}

void Holdings::EndRestore(uint64_t draft) {
  restoring_.erase(draft);
  Announce();
}

bool Holdings::IsWanted(const HeldVersion& held) const {
  return held.draft == retain_.current() || !held.leases.empty() ||
         restoring_.contains(held.draft);
}

bool Holdings::NeedsHolders(const HeldVersion& held) const {
  return held.draft == retain_.current() || restoring_.contains(held.draft) ||
         std::ranges::any_of(held.leases, [](const auto& one) {
           return one.second.needs_holders;
         });
}

void Holdings::Announce() {
  std::erase_if(held_,
                [&](const auto& entry) { return !IsWanted(entry.second); });
  std::erase_if(readers_, [&](const auto& entry) {
    return !held_.contains(entry.first) && !restoring_.contains(entry.first);
  });
  retain_.set_revision(cluster_.NextNumber());
  retain_.clear_leased();
  std::set<const Placed*> in_use = {open_.get()};
  for (auto& [draft, held] : held_) {
    held.only_copies |= !NeedsHolders(held);
    if (held.only_copies) continue;
    if (draft != retain_.current()) retain_.add_leased(draft);
    in_use.insert(held.placed.get());
  }
  for (const uint64_t draft : restoring_) {
    if (!held_.contains(draft)) retain_.add_leased(draft);
  }
  for (const std::string& member : std::exchange(told_, {})) Remind(member);
  for (const auto& [draft, members] : readers_) {
    told_.insert(members.begin(), members.end());
  }
  in_use.erase(nullptr);
  for (const Placed* placed : in_use) {
    for (const v1::Holder& holder : placed->holders) told_.insert(holder.id());
  }
}

void Holdings::Remind(const std::string& member) {
  v1::AttendResponse order;
  *order.mutable_retain() = retain_;
  cluster_.Post(member, std::move(order));
}

std::vector<bool> Holdings::Usable(const HeldVersion& held) const {
  std::vector<bool> usable;
  for (const v1::Holder& holder : held.placed->holders) {
    usable.push_back(!held.only_copies && cluster_.IsMember(holder.id()) &&
                     !held.evicted_by.contains(holder.id()));
  }
  return usable;
}

const HeldVersion* Holdings::Find(uint64_t version) const {
  // A step that was published again has several drafts.
  for (auto entry = held_.rbegin(); entry != held_.rend(); ++entry) {
    const HeldVersion& held = entry->second;
    if (held.record.number() == version &&
        Covers(held.placed->plan->definition->manifest,
               held.placed->placement.holdings, Usable(held))) {
      return &held;
    }
  }
  return nullptr;
}

std::vector<std::string> Holdings::LostHolders() const {
  std::vector<std::string> names;
  if (retain_.current() == 0) return names;
  for (const v1::Holder& holder : held_.at(retain_.current()).placed->holders) {
    if (!cluster_.IsMember(holder.id())) names.push_back(Quoted(holder.name()));
  }
  return names;
}

uint64_t Holdings::Lease(uint64_t draft, Clock::time_point end) {
  held_.at(draft).leases[++last_lease_] = {end};
  return last_lease_;
}

VersionLease* Holdings::FindLease(uint64_t lease) {
  for (auto& [draft, held] : held_) {
    if (held.leases.contains(lease)) return &held.leases.at(lease);
  }
  return nullptr;
}

bool Holdings::FailClaims(const SubscriptionId& id, uint64_t draft,
                          const absl::Status& reason) {
  bool any = false;
  for (auto& [own, held] : held_) {
    if (draft != 0 && draft != own) continue;
    for (auto& [number, lease] : held.leases) {
      if (std::erase(lease.readers.subscriptions, id) == 0) continue;
      lease.readers.copies_suffice = false;
      lease.failure = reason;
      any = true;
    }
  }
  return any;
}

void Holdings::RelieveHolders(const HaveWhole& have_whole) {
  for (auto& [draft, held] : held_) {
    for (auto& [number, lease] : held.leases) {
      lease.needs_holders = !lease.readers.copies_suffice ||
                            !have_whole(lease.readers.subscriptions, draft);
    }
  }
  EndLeases(0);
}

void Holdings::EndLeases(uint64_t lease) {
  const Clock::time_point now = Clock::now();
  bool freed = false;
  for (auto& [draft, held] : held_) {
    std::erase_if(held.leases, [&](const auto& entry) {
      return entry.first == lease || entry.second.end <= now;
    });
    freed |= !IsWanted(held) || (!held.only_copies && !NeedsHolders(held));
  }
  if (freed) Announce();
}

void Holdings::NoteEviction(const std::string& member, uint64_t draft) {
  const auto held = held_.find(draft);
  if (held != held_.end()) held->second.evicted_by.insert(member);
}

}  // namespace unstick
