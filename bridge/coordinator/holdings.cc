#include "bridge/coordinator/holdings.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace unstick {

const v1::Version* HeldVersion::RecordOf(uint64_t number) const {
  if (record.number() == number) return &record;
  const auto found = std::ranges::find(earlier, number, &v1::Version::number);
  return found == earlier.end() ? nullptr : &*found;
}

Holdings::Holdings(const std::string& run, uint64_t incarnation,
                   Cluster& cluster)
    : cluster_(cluster) {
  retain_.set_run(run);
  retain_.set_incarnation(incarnation);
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
  MakeCurrent(draft);
  *retain_.mutable_label() = LabelOf(record);
  // A step that is published again may bring a pinned version back.
  if (pins_.contains(record.number()))
    pins_.at(record.number()).set_draft(draft);
  // Its holders learn of it with their ranks' verdicts.
  for (const v1::Holder& holder : open_->holders) told_.erase(holder.id());
  DiscardDraft();
}

void Holdings::MakeCurrent(uint64_t draft) {
  retain_.set_current(draft);
  retain_.clear_idle();
  retain_.clear_on_disk();
  gave_way_.clear();
}

void Holdings::InstallRollback(
    uint64_t draft, const v1::Version& record,
    const std::shared_ptr<const Definition>& definition) {
  HeldVersion& held = held_.at(draft);
  held.earlier.push_back(std::exchange(held.record, record));
  held.record.set_weights_held(true);
  // The run's files may have changed since.
  if (*held.placed->plan->definition != *definition) {
    auto placed = std::make_shared<Placed>(*held.placed);
    placed->plan =
        std::make_shared<const ShardPlan>(ShardPlan{definition, {}, {}});
    held.placed = std::move(placed);
    held.definition_number = NumberOf(definition);
  }
  MakeCurrent(draft);
  *retain_.mutable_label() = LabelOf(record);
  Announce();
}

void Holdings::Pin(const v1::Version& record, uint64_t draft) {
  v1::Retain::Pin& pin = pins_[record.number()];
  *pin.mutable_label() = LabelOf(record);
  pin.set_draft(draft);
  Announce();
}

void Holdings::Unpin(uint64_t version) {
  pins_.erase(version);
  Announce();
}

void Holdings::NoteOnDisk(const std::set<uint64_t>& versions) {
  bool freed = false;
  for (auto& [number, pin] : pins_) {
    if (pin.draft() == 0 || !versions.contains(number)) continue;
    pin.clear_draft();
    freed = true;
  }
  if (freed) Announce();
}

bool Holdings::IsPinned(uint64_t draft) const {
  return std::ranges::any_of(
      pins_, [&](const auto& one) { return one.second.draft() == draft; });
}

bool Holdings::HasPinsInMemory() const {
  return std::ranges::any_of(
      pins_, [](const auto& one) { return one.second.draft() != 0; });
}

void Holdings::SetUse(bool unused, bool idle, bool on_disk) {
  if (retain_.unused() == unused && retain_.idle() == idle &&
      retain_.on_disk() == on_disk) {
    return;
  }
  retain_.set_unused(unused);
  retain_.set_idle(idle);
  retain_.set_on_disk(on_disk);
  Announce();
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
  label.set_incarnation(retain_.incarnation());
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
  v1::ConnectMemberResponse message;
  *message.mutable_restore() = order;
  cluster_.Post(member, std::move(message));
}

void Holdings::InstallRestored(HeldVersion version, bool current) {
  version.record.set_weights_held(true);
  version.definition_number = NumberOf(version.placed->plan->definition);
  held_.try_emplace(version.draft, version).first->second.placed =
      version.placed;
  if (!current || retain_.current() == version.draft) return;
  MakeCurrent(version.draft);
  retain_.clear_label();
  Announce();
}

void Holdings::EndRestore(uint64_t draft) {
  restoring_.erase(draft);
  Announce();
}

bool Holdings::IsWanted(const HeldVersion& held) const {
  return held.draft == retain_.current() || !held.leases.empty() ||
         restoring_.contains(held.draft) || IsPinned(held.draft);
}

bool Holdings::NeedsHolders(const HeldVersion& held) const {
  return held.draft == retain_.current() || restoring_.contains(held.draft) ||
         IsPinned(held.draft) ||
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
  retain_.clear_pins();
  for (const auto& [number, pin] : pins_) *retain_.add_pins() = pin;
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
  v1::ConnectMemberResponse order;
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
    if (held.RecordOf(version) != nullptr &&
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
  const uint64_t lease = cluster_.NextNumber();
  held_.at(draft).leases[lease] = {end};
  return lease;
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

bool Holdings::HasLeases() const {
  return std::ranges::any_of(
      held_, [](const auto& one) { return !one.second.leases.empty(); });
}

void Holdings::NoteEviction(const std::string& member,
                            const v1::Eviction& eviction) {
  const auto held = held_.find(eviction.draft());
  if (held == held_.end()) return;
  held->second.evicted_by.insert(member);
  if (eviction.gave_way().empty() || eviction.draft() != retain_.current() ||
      Find(held->second.record.number()) != nullptr) {
    return;
  }
  // The other holders' parts are of no use now.
  MakeCurrent(0);
  retain_.clear_label();
  gave_way_ = Printable(eviction.gave_way());
  Announce();
}

}  // namespace unstick
