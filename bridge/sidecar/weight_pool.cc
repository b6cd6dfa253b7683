#include "bridge/sidecar/weight_pool.h"

#include <algorithm>

namespace unstick {

std::shared_ptr<WeightStore::Slab> WeightStore::Pool::Find(
    uint64_t draft) const {
  for (const auto& slab : slabs) {
    if (draft != 0 && slab->draft == draft) return slab;
  }
  return nullptr;
}

bool WeightStore::Pool::IsLeased(const Slab& slab) const {
  return std::ranges::count(retain.leased(), slab.draft) > 0;
}

bool WeightStore::Pool::HasPinnedVersion(const Slab& slab) const {
  return slab.draft != 0 && std::ranges::count(retain.pins(), slab.draft,
                                               &v1::Retain::Pin::draft) > 0;
}

bool WeightStore::Pool::IsKept(const Slab& slab) const {
  return slab.draft != 0 && (slab.draft == retain.open() ||
                             slab.draft == retain.current() || IsLeased(slab));
}

bool WeightStore::Pool::IsOwedToDisk(const Slab& slab) const {
  return slab.draft != 0 &&
         (slab.draft == saving || (unsaved && slab.draft == unsaved->draft));
}

bool WeightStore::Pool::IsEmpty() const {
  return slabs.empty() && retain.open() == 0 && retain.leased().empty() &&
         !unsaved && !gave_way;
}

bool WeightStore::Pool::MayGiveWay() const {
  return retain.unused() && (retain.idle() || retain.on_disk()) &&
         publishers == 0 && retain.open() == 0 && retain.leased().empty() &&
         restoring == 0 && Find(retain.current()) != nullptr &&
         std::ranges::none_of(slabs, [&](const auto& slab) {
           return slab->pins > 0 || IsOwedToDisk(*slab) ||
                  HasPinnedVersion(*slab);
         });
}

uint64_t WeightStore::Pool::Bytes() const {
  uint64_t bytes = 0;
  for (const auto& slab : slabs) bytes += slab->is_extra() ? 0 : slab->size();
  return bytes;
}

uint64_t WeightStore::Pool::SecuredBytes() const {
  uint64_t bytes = 0;
  for (const auto& slab : slabs)
    bytes += slab->secured && !slab->is_extra() ? slab->size() : 0;
  return bytes;
}

size_t WeightStore::Pool::MostBuffers() const {
  return kBuffersPerRun + std::ranges::count_if(slabs, [](const auto& slab) {
           return slab->secured && !slab->is_extra();
         });
}

std::vector<WeightStore::Unsaved> WeightStore::Pool::ListUnsaved() const {
  std::vector<Unsaved> all;
  if (unsaved) all.push_back(*unsaved);
  for (const v1::Retain::Pin& pin : retain.pins()) {
    const std::shared_ptr<Slab> slab = Find(pin.draft());
    if (slab != nullptr &&
        !settled_pins.contains({pin.label().number(), pin.draft()})) {
      all.push_back({pin.label(), pin.draft(), slab->storage, true});
    }
  }
  return all;
}

void WeightStore::Pool::Trim(const Storage* wanted, Location location) {
  // There are too many once a pin has ended.
  auto excess = std::ranges::count_if(
                    slabs, [](const auto& slab) { return !slab->is_extra(); }) -
                static_cast<ptrdiff_t>(MostBuffers());
  std::erase_if(slabs, [&](const auto& slab) {
    if (!IsFree(*slab)) return false;
    const bool unfit = wanted == nullptr ? !IsOwedToDisk(*slab)
                                         : slab->size() != wanted->holding.size;
    if (slab->is_extra()) return unfit;
    const bool goes = unfit || slab->buffer->location() != location ||
                      (excess > 0 && !IsOwedToDisk(*slab));
    if (goes) --excess;
    return goes;
  });
}

void WeightStore::Pool::Trim(Location location) {
  std::shared_ptr<Slab> newest = Find(retain.open());
  if (newest == nullptr) newest = Find(retain.current());
  if (newest == nullptr) parked = nullptr;
  Trim(newest != nullptr ? newest->storage.get() : nullptr, location);
}

void WeightStore::Pool::Shrink(Slabs& freed) {
  parked = nullptr;
  std::erase_if(slabs, [&](const auto& slab) {
    if (!IsFree(*slab) || IsOwedToDisk(*slab)) return false;
    freed.push_back(slab);
    return true;
  });
}

std::shared_ptr<WeightStore::Slab> WeightStore::Pool::Take(
    const Storage& storage, Location location) {
  Trim(&storage, location);
  const auto worth = [&](const Slab& slab) {
    return std::pair(IsOwedToDisk(slab), slab.draft);
  };
  const auto extras =
      std::stable_partition(slabs.begin(), slabs.end(),
                            [](const auto& slab) { return !slab->is_extra(); });
  const bool may_grow = std::cmp_less(extras - slabs.begin(), MostBuffers());
  std::shared_ptr<Slab> least_missed;
  for (const auto& slab : slabs) {
    if (!IsFree(*slab) || (may_grow && slab->is_extra())) continue;
    if (!spared.contains(slab->draft) && !IsOwedToDisk(*slab)) return slab;
    if (least_missed == nullptr || worth(*slab) < worth(*least_missed)) {
      least_missed = slab;
    }
  }
  if (!may_grow) return least_missed;
  return slabs.emplace_back(std::make_shared<Slab>());
}

WeightStore::Slab* WeightStore::Pool::OldestLeased() const {
  Slab* oldest = nullptr;
  for (const auto& slab : slabs) {
    if (slab->draft == retain.current() || slab->secured) continue;
    if (!IsLeased(*slab)) return nullptr;
    if (oldest == nullptr || slab->draft < oldest->draft) oldest = slab.get();
  }
  return oldest;
}

}  // namespace unstick
