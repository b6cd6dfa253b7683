#include "bridge/sidecar/weight_store.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "bridge/sidecar/weight_pool.h"

namespace unstick {
namespace {

// Reads the copy back, since nothing later compares it with the original.
absl::Status CopyBuffer(Device& device, const SharedBuffer& from,
                        const SharedBuffer& to, uint64_t size) {
  PassJob job = {.strip = {0, size / 2},
                 .dtype = Dtype::kUint16,
                 .source = from.data(),
                 .served = to.data()};
  ASSIGN_OR_RETURN(const auto written, device.RunPass({&job, 1}, {}));
  job.source = std::exchange(job.served, nullptr);
  ASSIGN_OR_RETURN(const auto read, device.RunPass({&job, 1}, {}));
  if (read == written) return absl::OkStatus();
  return WrongBits("a version was damaged between the GPU and the host");
}

absl::Status NoLongerWanted() {
  return absl::AbortedError("its buffer was needed for a step");
}

}  // namespace

WeightStore::WeightStore(Device& device, Settings settings)
    : device_(device), settings_(settings), location_(settings.location) {}

WeightStore::~WeightStore() = default;

const std::shared_ptr<WeightStore::Pool>& WeightStore::PoolOf(
    const std::string& run) {
  std::shared_ptr<Pool>& pool = pools_[run];
  if (pool == nullptr) pool = std::make_shared<Pool>();
  return pool;
}

WeightStore::Pin WeightStore::PinSlab(const std::shared_ptr<Slab>& slab) {
  ++slab->pins;
  return {new Pinned{slab->buffer, slab->storage},
          [this, slab](const Pinned* pinned) {
            delete pinned;
            const MutexLock lock(mutex_);
            --slab->pins;
            mutex_.NotifyAll();
          }};
}

uint64_t WeightStore::BytesInUse() {
  const MutexLock lock(mutex_);
  uint64_t bytes = 0;
  for (const auto& [run, pool] : pools_) {
    for (const auto& slab : pool->slabs) bytes += slab->size();
    bytes += pool->parked ? pool->parked->size() : 0;
  }
  return bytes;
}

uint64_t WeightStore::BytesOnGpu(const std::string& run) {
  const MutexLock lock(mutex_);
  if (!pools_.contains(run)) return 0;
  uint64_t bytes = 0;
  for (const auto& slab : pools_.at(run)->slabs) {
    if (slab->buffer != nullptr && slab->buffer->location() == Location::kGpu)
      bytes += slab->size();
  }
  return bytes;
}

uint64_t WeightStore::BudgetLeft(Location location) const {
  if (location != settings_.location) {
    return location == Location::kHost ? settings_.host_budget
                                       : settings_.budget;
  }
  uint64_t left = settings_.budget;
  for (const auto& [run, pool] : pools_) {
    left -= std::min(left, pool->BytesOfBudget());
  }
  return left;
}

uint64_t WeightStore::SpareBytes(Location location) {
  const MutexLock lock(mutex_);
  const uint64_t left = BudgetLeft(location);
  return location == Location::kHost
             ? left - std::min<uint64_t>(left, set_aside_)
             : left;
}

std::shared_ptr<const void> WeightStore::TakeFromBudget(uint64_t bytes) {
  if (set_aside_ + bytes > BudgetLeft(Location::kHost)) return nullptr;
  set_aside_ += bytes;
  return {this, [bytes](WeightStore* store) { store->set_aside_ -= bytes; }};
}

std::shared_ptr<const void> WeightStore::SetAside(uint64_t bytes) {
  const MutexLock lock(mutex_);
  return TakeFromBudget(bytes);
}

bool WeightStore::IsOverdrawn() {
  const MutexLock lock(mutex_);
  return set_aside_ > BudgetLeft(Location::kHost);
}

void WeightStore::FreeIdle() {
  constexpr double kIdleSeconds = 30;
  Pool::Slabs idle;  // Freed after the lock.
  const MutexLock lock(mutex_);
  for (const auto& entry : pools_) {
    Pool& pool = *entry.second;
    if (pool.retain.idle() && pool.publishers == 0) pool.Shrink(idle);
    std::erase_if(pool.slabs, [&](const auto& slab) {
      const bool awaits_a_step =
          !slab->is_extra() &&
          (pool.publishers > 0 || pool.spared.contains(slab->draft));
      if (!pool.IsFree(*slab) || pool.IsOwedToDisk(*slab) || awaits_a_step)
        slab->used = Clock::now();
      if (SecondsSince(slab->used) < kIdleSeconds) return false;
      idle.push_back(slab);
      return true;
    });
  }
  std::erase_if(pools_, [](const auto& entry) {
    return entry.second.use_count() == 1 && entry.second->IsEmpty();
  });
}

void WeightStore::StartTerm(uint32_t term) {
  const MutexLock lock(mutex_);
  if (std::exchange(term_, term) == term) return;
  for (const auto& [run, pool] : pools_) {
    pool->retain.Clear();
    pool->gave_way.reset();
    for (const auto& slab : pool->slabs) slab->secured = false;
    pool->Trim(location_);
  }
  mutex_.NotifyAll();
}

void WeightStore::TakePins(Pool& pool) {
  pool.pinned.clear();
  for (const auto& pin : pool.retain.pins())
    pool.pinned.insert(pin.label().number());
  std::erase_if(pool.settled_pins, [&](const auto& settled) {
    return !pool.pinned.contains(settled.first);
  });
  for (const auto& slab : pool.slabs)
    slab->secured &= pool.HasPinnedVersion(*slab);
  // SecurePinned reports a lack of room.
  for (const auto& slab : pool.slabs) {
    if (pool.HasPinnedVersion(*slab))
      Secure(pool.retain.run(), *slab).IgnoreError();
  }
}

void WeightStore::Apply(const v1::Retain& retain) {
  const MutexLock lock(mutex_);
  Pool& pool = *PoolOf(retain.run());
  if (retain.revision() >> 32 != term_ ||
      retain.revision() <= pool.retain.revision()) {
    return;
  }
  // A rollback may give the same draft a new number.
  if (tracks_unsaved_ && retain.has_label() &&
      (retain.current() != pool.retain.current() ||
       retain.label().number() != pool.retain.label().number())) {
    if (const std::shared_ptr<Slab> slab = pool.Find(retain.current())) {
      pool.unsaved = {retain.label(), slab->draft, slab->storage};
    }
  }
  if (pool.gave_way && pool.gave_way->draft() != retain.current())
    pool.gave_way.reset();
  pool.retain = retain;
  TakePins(pool);
  pool.Trim(location_);
  mutex_.NotifyAll();
}

void WeightStore::Forget(const v1::Deletion& deletion) {
  const MutexLock lock(mutex_);
  if (!pools_.contains(deletion.run())) return;
  Pool& pool = *pools_.at(deletion.run());
  if (pool.unsaved &&
      pool.unsaved->label.incarnation() < deletion.incarnation()) {
    pool.unsaved.reset();
    pool.saving = 0;
  }
  if (pool.retain.revision() > 0 &&
      pool.retain.incarnation() < deletion.incarnation()) {
    const uint64_t revision = pool.retain.revision();
    pool.retain.Clear();
    pool.retain.set_revision(revision);
    pool.gave_way.reset();
    TakePins(pool);
  }
  pool.Trim(location_);
}

bool WeightStore::Knows(const std::string& run) {
  const MutexLock lock(mutex_);
  return pools_.contains(run);
}

bool WeightStore::IsPinned(const std::string& run, uint64_t version) {
  const MutexLock lock(mutex_);
  return PoolOf(run)->pinned.contains(version);
}

std::shared_ptr<const void> WeightStore::AddPublisher(const std::string& run) {
  const MutexLock lock(mutex_);
  const std::shared_ptr<Pool>& pool = PoolOf(run);
  ++pool->publishers;
  return {pool.get(), [this, pool](Pool*) {
            const MutexLock leaving(mutex_);
            if (--pool->publishers == 0) pool->reserved = 0;
            pool->Trim(location_);
          }};
}

std::shared_ptr<const void> WeightStore::Spare(const std::string& run,
                                               uint64_t draft) {
  const MutexLock lock(mutex_);
  const std::shared_ptr<Pool>& pool = PoolOf(run);
  return {pool.get(), [this, pool, entry = pool->spared.insert(draft)](Pool*) {
            const MutexLock ending(mutex_);
            pool->spared.erase(entry);
          }};
}

void WeightStore::TrackUnsaved() {
  const MutexLock lock(mutex_);
  tracks_unsaved_ = true;
}

std::vector<WeightStore::Unsaved> WeightStore::ListUnsaved() {
  const MutexLock lock(mutex_);
  std::vector<Unsaved> all;
  for (const auto& [run, pool] : pools_)
    std::ranges::move(pool->ListUnsaved(), std::back_inserter(all));
  return all;
}

std::shared_ptr<const void> WeightStore::Saving(const std::string& run,
                                                uint64_t draft) {
  const MutexLock lock(mutex_);
  const std::shared_ptr<Pool>& pool = PoolOf(run);
  pool->saving = draft;
  return {pool.get(), [this, pool](Pool*) {
            const MutexLock ending(mutex_);
            pool->saving = 0;
            pool->Trim(location_);
          }};
}

void WeightStore::Settle(const Unsaved& version) {
  const MutexLock lock(mutex_);
  Pool& pool = *PoolOf(version.label.run());
  const uint64_t number = version.label.number();
  if (version.for_pin) {
    pool.settled_pins.emplace(number, version.draft);
  } else if (pool.unsaved && pool.unsaved->draft == version.draft &&
             pool.unsaved->label.number() == number) {
    pool.unsaved.reset();
  }
  pool.Trim(location_);
}

absl::Status WeightStore::BeginRestore(
    const std::string& run, uint64_t draft,
    const std::shared_ptr<const Storage>& storage) {
  const MutexLock lock(mutex_);
  Pool& pool = *PoolOf(run);
  if (!pool.IsKept({draft, nullptr, nullptr})) return NoLongerWanted();
  RETURN_IF_ERROR(Reserve(run, storage->holding.size));
  if (pool.publishers == 0) pool.reserved = 0;
  const std::shared_ptr<Slab> taken = pool.Take(*storage, location_);
  if (taken == nullptr) return Unavailable("all its buffers are in use");
  taken->draft = pool.restoring = draft;
  taken->storage = storage;
  return GiveBuffer(pool, taken);
}

absl::StatusOr<WeightStore::Pin> WeightStore::AccessRestore(
    const std::string& run) {
  const MutexLock lock(mutex_);
  const Pool& pool = *PoolOf(run);
  const std::shared_ptr<Slab> slab = pool.Find(pool.restoring);
  if (slab == nullptr || !pool.IsKept(*slab)) return NoLongerWanted();
  return PinSlab(slab);
}

void WeightStore::EndRestore(const std::string& run, bool whole) {
  const MutexLock lock(mutex_);
  Pool& pool = *PoolOf(run);
  const std::shared_ptr<Slab> slab =
      pool.Find(std::exchange(pool.restoring, 0));
  if (slab != nullptr && !whole) slab->draft = 0;
  pool.Trim(location_);
  mutex_.NotifyAll();
}

absl::StatusOr<double> WeightStore::PrepareDraft(
    const std::string& run, uint64_t draft,
    const std::shared_ptr<const Storage>& storage, Clock::time_point patience,
    const Cancelled& cancelled, const OnEviction& on_eviction) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(Reserve(run, storage->holding.size));
  const std::shared_ptr<Pool> through_the_wait = PoolOf(run);
  Pool& pool = *through_the_wait;
  std::shared_ptr<Slab> taken;
  const Clock::time_point start = Clock::now();
  bool held_up = false;
  const auto settled = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (pool.retain.open() != draft) return true;
    if (const auto slab = pool.Find(draft)) return slab->buffer != nullptr;
    taken = pool.Take(*storage, location_);
    Slab* oldest = taken == nullptr ? pool.OldestLeased() : nullptr;
    if (oldest == nullptr) return taken != nullptr;
    if (auto room = TakeFromBudget(storage->holding.size)) {
      taken = pool.slabs.emplace_back(std::make_shared<Slab>());
      taken->set_aside = std::move(room);
      return true;
    }
    held_up = true;
    if (Clock::now() >= patience) {
      on_eviction(std::exchange(oldest->draft, 0));
      taken = pool.Take(*storage, location_);
    }
    return taken != nullptr;
  };
  // Past `patience` this waits only for the sidecar's own passes.
  while (!mutex_.Await(After(1), cancelled, settled)) {
    if (cancelled()) return absl::CancelledError("the publisher has gone");
  }
  const double waited = held_up ? SecondsSince(start) : 0;
  if (taken == nullptr) return waited;

  const std::shared_ptr<Slab> current = pool.Find(pool.retain.current());
  taken->draft = draft;
  taken->storage = storage;
  taken->comparable = current && current->draft != pool.restoring &&
                      current->storage->IsLaidOutLike(*storage);
  RETURN_IF_ERROR(GiveBuffer(pool, taken));
  return waited;
}

absl::Status WeightStore::GiveBuffer(Pool& pool,
                                     const std::shared_ptr<Slab>& taken) {
  taken->used = Clock::now();
  if (taken->buffer != nullptr) return absl::OkStatus();

  // Allocation takes long, and readers must not wait for it.
  ++taken->pins;
  const Location location = taken->is_extra() ? Location::kHost : location_;
  // An extra one is not sealed, so that its pages can be freed under idle
  // clients.
  auto buffer = mutex_.Unlocked([&] {
    return device_.Allocate(
        taken->size(), location,
        taken->is_extra() ? ClientAccess::kWritable : ClientAccess::kReadOnly);
  });
  --taken->pins;
  mutex_.NotifyAll();
  if (buffer.ok()) {
    taken->buffer = *std::move(buffer);
    return absl::OkStatus();
  }
  std::erase(pool.slabs, taken);
  return buffer.status();
}

absl::StatusOr<WeightStore::DraftAccess> WeightStore::AccessDraft(
    const std::string& run, uint64_t draft) {
  const MutexLock lock(mutex_);
  const Pool& pool = *PoolOf(run);
  const std::shared_ptr<Slab> slab = pool.Find(draft);
  if (pool.retain.open() != draft || !slab || slab->buffer == nullptr) {
    return Refused("the step has ended");
  }
  return DraftAccess{
      PinSlab(slab),
      slab->comparable ? PinSlab(pool.Find(pool.retain.current())) : nullptr};
}

absl::StatusOr<WeightStore::Pin> WeightStore::Access(const std::string& run,
                                                     uint64_t draft) {
  const MutexLock lock(mutex_);
  const Pool& pool = *PoolOf(run);
  const std::shared_ptr<Slab> slab = pool.Find(draft);
  if (slab != nullptr && slab->buffer != nullptr && draft != pool.restoring) {
    return PinSlab(slab);
  }
  return TimedOut(
      "the load lost its lease: that ran out, or the trainer had waited long "
      "enough for the buffer");
}

absl::Status WeightStore::MoveTo(Location location) {
  const MutexLock one_at_a_time(moving_);
  std::vector<std::tuple<Pool*, std::shared_ptr<Slab>, Pin>> misplaced;
  {
    const MutexLock lock(mutex_);
    location_ = location;
    for (const auto& [run, pool] : pools_) {
      pool->Trim(location);
      for (const auto& slab : pool->slabs) {
        if (pool->IsKept(*slab) && slab->draft != pool->retain.open() &&
            slab->draft != pool->restoring && !slab->is_extra() &&
            slab->buffer->location() != location) {
          misplaced.emplace_back(pool.get(), slab, PinSlab(slab));
        }
      }
    }
  }
  for (const auto& [pool, slab, pin] : misplaced) {
    std::shared_ptr<SharedBuffer> to;
    {
      const MutexLock lock(mutex_);
      to = std::exchange(pool->parked, nullptr);
    }
    // A load that began before it was parked may still be reading it.
    if (to.use_count() != 1 || to->size() != slab->size() ||
        to->location() != location) {
      ASSIGN_OR_RETURN(to, device_.Allocate(slab->size(), location,
                                            ClientAccess::kReadOnly));
    }
    RETURN_IF_ERROR(CopyBuffer(device_, *pin->buffer, *to, slab->size()));
    const MutexLock lock(mutex_);
    std::swap(slab->buffer, to);
    if (to->location() == Location::kHost) pool->parked = to;
  }
  return absl::OkStatus();
}

}  // namespace unstick
