// One run's buffers in the weight store, and which of them may be reused. The
// store's lock guards it.
#ifndef UNSTICK_BRIDGE_SIDECAR_WEIGHT_POOL_H_
#define UNSTICK_BRIDGE_SIDECAR_WEIGHT_POOL_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "bridge/sidecar/weight_store.h"

namespace unstick {

struct WeightStore::Slab {
  uint64_t draft = 0;
  std::shared_ptr<const Storage> storage;
  std::shared_ptr<SharedBuffer> buffer;  // Null while it is being allocated.
  bool comparable = false;               // With the version before it.
  int pins = 0;
  // Set for an extra one, which is in host memory: a trainer needs its GPU.
  std::shared_ptr<const void> set_aside = {};
  Clock::time_point used = {};
  // It has a pinned version, and room of its own, so no step takes it.
  bool secured = false;

  uint64_t size() const { return storage->holding.size; }
  bool is_extra() const { return set_aside != nullptr; }
};

struct WeightStore::Pool {
  using Slabs = std::vector<std::shared_ptr<Slab>>;

  std::shared_ptr<Slab> Find(uint64_t draft) const;
  bool IsLeased(const Slab& slab) const;
  bool HasPinnedVersion(const Slab& slab) const;
  bool IsKept(const Slab& slab) const;
  bool IsFree(const Slab& slab) const {
    return slab.pins == 0 && !IsKept(slab);
  }
  bool IsOwedToDisk(const Slab& slab) const;
  // Whether the store may forget it.
  bool IsEmpty() const;
  // Whether all its buffers may go, to make room for another run.
  bool MayGiveWay() const;

  // All three leave out the extra ones.
  uint64_t Bytes() const;
  uint64_t SecuredBytes() const;
  size_t MostBuffers() const;
  uint64_t BytesOfBudget() const { return std::max(reserved, Bytes()); }

  std::vector<Unsaved> ListUnsaved() const;

  // Frees what a draft like `wanted` could not use.
  void Trim(const Storage* wanted, Location location);
  void Trim(Location location);
  // Moves to `freed` the buffers that wait only for another step.
  void Shrink(Slabs& freed);

  // A slab for a draft, perhaps with no buffer yet. Null if all are busy.
  std::shared_ptr<Slab> Take(const Storage& storage, Location location);
  // Null unless every slab is current, secured or leased.
  Slab* OldestLeased() const;

  v1::Retain retain;
  Slabs slabs;
  // The host buffer of the last release, since pinning another takes seconds.
  std::shared_ptr<SharedBuffer> parked;
  std::multiset<uint64_t> spared;  // Drafts.
  std::optional<Unsaved> unsaved;
  // Versions. Unlike `retain`, they outlast the coordinator.
  std::set<uint64_t> pinned;
  std::set<std::pair<uint64_t, uint64_t>> settled_pins;  // Version and draft.
  // Until the coordinator shows that it knows.
  std::optional<v1::Eviction> gave_way;
  uint64_t saving = 0;     // A draft.
  uint64_t restoring = 0;  // Likewise.
  uint32_t publishers = 0;
  uint64_t reserved = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_WEIGHT_POOL_H_
