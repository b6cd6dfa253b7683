#include "bridge/sidecar/weight_store.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "base/text.h"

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

struct WeightStore::Slab {
  uint64_t draft = 0;
  std::shared_ptr<const Storage> storage;
  std::shared_ptr<SharedBuffer> buffer;  // Null while it is being allocated.
  bool comparable = false;               // With the version before it.
  int pins = 0;
  // Set for an extra one, which is in host memory: a trainer needs its GPU.
  std::shared_ptr<const void> set_aside = {};
  Clock::time_point used = {};

  uint64_t size() const { return storage->holding.size; }
  bool is_extra() const { return set_aside != nullptr; }
};

struct WeightStore::Pool {
  std::shared_ptr<Slab> Find(uint64_t draft) const {
    for (const auto& slab : slabs) {
      if (draft != 0 && slab->draft == draft) return slab;
    }
    return nullptr;
  }

  bool IsLeased(const Slab& slab) const {
    return std::count(retain.leased().begin(), retain.leased().end(),
                      slab.draft) > 0;
  }
  bool IsKept(const Slab& slab) const {
    return slab.draft != 0 &&
           (slab.draft == retain.open() || slab.draft == retain.current() ||
            IsLeased(slab));
  }
  bool IsFree(const Slab& slab) const {
    return slab.pins == 0 && !IsKept(slab);
  }

  bool IsOwedToDisk(const Slab& slab) const {
    return slab.draft != 0 &&
           (slab.draft == saving || (unsaved && slab.draft == unsaved->draft));
  }

  // Without the extra ones.
  uint64_t Bytes() const {
    uint64_t bytes = 0;
    for (const auto& slab : slabs) bytes += slab->is_extra() ? 0 : slab->size();
    return bytes;
  }

  // Frees what a draft like `wanted` could not use.
  void Trim(const Storage* wanted, Location location) {
    std::erase_if(slabs, [&](const auto& slab) {
      return IsFree(*slab) &&
             ((wanted == nullptr ? !IsOwedToDisk(*slab)
                                 : slab->size() != wanted->holding.size) ||
              (!slab->is_extra() && slab->buffer->location() != location));
    });
  }
  void Trim(Location location) {
    std::shared_ptr<Slab> newest = Find(retain.open());
    if (newest == nullptr) newest = Find(retain.current());
    if (newest == nullptr) parked = nullptr;
    Trim(newest != nullptr ? newest->storage.get() : nullptr, location);
  }

  // A slab for a draft, perhaps with no buffer yet. Null if all are busy.
  std::shared_ptr<Slab> Take(const Storage& storage, Location location) {
    Trim(&storage, location);
    const auto worth = [&](const Slab& slab) {
      return std::pair(IsOwedToDisk(slab), slab.draft);
    };
    const auto extras = std::stable_partition(
        slabs.begin(), slabs.end(),
        [](const auto& slab) { return !slab->is_extra(); });
    const bool may_grow = extras - slabs.begin() < ptrdiff_t{kBuffersPerRun};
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

  // Null unless every slab but the current one is leased.
  Slab* OldestLeased() const {
    Slab* oldest = nullptr;
    for (const auto& slab : slabs) {
      if (slab->draft == retain.current()) continue;
      if (!IsLeased(*slab)) return nullptr;
      if (oldest == nullptr || slab->draft < oldest->draft) oldest = slab.get();
    }
    return oldest;
  }

  v1::Retain retain;
  std::vector<std::shared_ptr<Slab>> slabs;
  // The host buffer of the last release, since pinning another takes seconds.
  std::shared_ptr<SharedBuffer> parked;
  std::multiset<uint64_t> spared;  // Drafts.
  std::optional<Unsaved> unsaved;
  uint64_t saving = 0;     // A draft.
  uint64_t restoring = 0;  // Likewise.
  uint32_t publishers = 0;
  uint64_t reserved = 0;
};

WeightStore::WeightStore(Device& device, Settings settings)
    : device_(device), settings_(settings), location_(settings.location) {}

WeightStore::~WeightStore() = default;

WeightStore::Pool& WeightStore::PoolOf(const std::string& run) {
  std::unique_ptr<Pool>& pool = pools_[run];
  if (pool == nullptr) pool = std::make_unique<Pool>();
  return *pool;
}

WeightStore::Pin WeightStore::PinSlab(const std::shared_ptr<Slab>& slab) {
  ++slab->pins;
  return {new Pinned{slab->buffer, slab->storage},
          [this, slab](const Pinned* pinned) {
            delete pinned;
            const std::lock_guard lock(mutex_);
            --slab->pins;
            changed_.notify_all();
          }};
}

uint64_t WeightStore::BytesInUse() {
  const std::lock_guard lock(mutex_);
  uint64_t bytes = 0;
  for (const auto& [run, pool] : pools_) {
    for (const auto& slab : pool->slabs) bytes += slab->size();
    bytes += pool->parked ? pool->parked->size() : 0;
  }
  return bytes;
}

uint64_t WeightStore::BytesOnGpu(const std::string& run) {
  const std::lock_guard lock(mutex_);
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
    left -= std::min(left, std::max(pool->reserved, pool->Bytes()));
  }
  return left;
}

uint64_t WeightStore::SpareBytes(Location location) {
  const std::lock_guard lock(mutex_);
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
  const std::lock_guard lock(mutex_);
  return TakeFromBudget(bytes);
}

bool WeightStore::IsOverdrawn() {
  const std::lock_guard lock(mutex_);
  return set_aside_ > BudgetLeft(Location::kHost);
}

void WeightStore::FreeIdle() {
  constexpr double kIdleSeconds = 30;
  std::vector<std::shared_ptr<Slab>> idle;  // Freed after the lock.
  const std::lock_guard lock(mutex_);
  for (const auto& entry : pools_) {
    Pool& pool = *entry.second;
    std::erase_if(pool.slabs, [&](const auto& slab) {
      if (!pool.IsFree(*slab) || pool.IsOwedToDisk(*slab))
        slab->used = Clock::now();
      if (!slab->is_extra() || SecondsSince(slab->used) < kIdleSeconds)
        return false;
      idle.push_back(slab);
      return true;
    });
  }
}

void WeightStore::StartTerm(uint32_t term) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(term_, term) == term) return;
  for (const auto& [run, pool] : pools_) {
    pool->retain.Clear();
    pool->Trim(location_);
  }
  changed_.notify_all();
}

void WeightStore::Apply(const v1::Retain& retain) {
  const std::lock_guard lock(mutex_);
  Pool& pool = PoolOf(retain.run());
  if (retain.revision() >> 32 != term_ ||
      retain.revision() <= pool.retain.revision()) {
    return;
  }
  if (tracks_unsaved_ && retain.has_label() &&
      retain.current() != pool.retain.current()) {
    if (const std::shared_ptr<Slab> slab = pool.Find(retain.current())) {
      pool.unsaved = {retain.label(), slab->draft, slab->storage};
    }
  }
  pool.retain = retain;
  pool.Trim(location_);
  changed_.notify_all();
}

std::shared_ptr<const void> WeightStore::AddPublisher(const std::string& run) {
  const std::lock_guard lock(mutex_);
  Pool& pool = PoolOf(run);
  ++pool.publishers;
  return {&pool, [this](Pool* left) {
            const std::lock_guard leaving(mutex_);
            if (--left->publishers == 0) left->reserved = 0;
            left->Trim(location_);
          }};
}

std::shared_ptr<const void> WeightStore::Spare(const std::string& run,
                                               uint64_t draft) {
  const std::lock_guard lock(mutex_);
  Pool& pool = PoolOf(run);
  return {&pool, [this, entry = pool.spared.insert(draft)](Pool* of) {
            const std::lock_guard ending(mutex_);
            of->spared.erase(entry);
          }};
}

void WeightStore::TrackUnsaved() {
  const std::lock_guard lock(mutex_);
  tracks_unsaved_ = true;
}

std::vector<WeightStore::Unsaved> WeightStore::ListUnsaved() {
  const std::lock_guard lock(mutex_);
  std::vector<Unsaved> all;
  for (const auto& [run, pool] : pools_) {
    if (const std::optional<Unsaved>& one = pool->unsaved) all.push_back(*one);
  }
  return all;
}

std::shared_ptr<const void> WeightStore::Saving(const std::string& run,
                                                uint64_t draft) {
  const std::lock_guard lock(mutex_);
  Pool& pool = PoolOf(run);
  pool.saving = draft;
  return {&pool, [this](Pool* of) {
            const std::lock_guard ending(mutex_);
            of->saving = 0;
            of->Trim(location_);
          }};
}

void WeightStore::Settle(const std::string& run, uint64_t draft) {
  const std::lock_guard lock(mutex_);
  Pool& pool = PoolOf(run);
  if (pool.unsaved && pool.unsaved->draft == draft) pool.unsaved.reset();
  pool.Trim(location_);
}

absl::Status WeightStore::BeginRestore(
    const std::string& run, uint64_t draft,
    const std::shared_ptr<const Storage>& storage) {
  std::unique_lock lock(mutex_);
  Pool& pool = PoolOf(run);
  if (!pool.IsKept({draft, nullptr, nullptr})) return NoLongerWanted();
  RETURN_IF_ERROR(Reserve(run, storage->holding.size));
  if (pool.publishers == 0) pool.reserved = 0;
  const std::shared_ptr<Slab> taken = pool.Take(*storage, location_);
  if (taken == nullptr) return Unavailable("all its buffers are in use");
  taken->draft = pool.restoring = draft;
  taken->storage = storage;
  return GiveBuffer(lock, pool, taken);
}

absl::StatusOr<WeightStore::Pin> WeightStore::AccessRestore(
    const std::string& run) {
  const std::lock_guard lock(mutex_);
  const Pool& pool = PoolOf(run);
  const std::shared_ptr<Slab> slab = pool.Find(pool.restoring);
  if (slab == nullptr || !pool.IsKept(*slab)) return NoLongerWanted();
  return PinSlab(slab);
}

void WeightStore::EndRestore(const std::string& run, bool whole) {
  const std::lock_guard lock(mutex_);
  Pool& pool = PoolOf(run);
  const std::shared_ptr<Slab> slab =
      pool.Find(std::exchange(pool.restoring, 0));
  if (slab != nullptr && !whole) slab->draft = 0;
  pool.Trim(location_);
  changed_.notify_all();
}

absl::StatusOr<uint64_t> WeightStore::Needed(const std::string& run,
                                             uint64_t size,
                                             uint64_t publishers) const {
  uint64_t others = 0;
  for (const auto& [name, pool] : pools_) {
    if (name != run) others += std::max(pool->reserved, pool->Bytes());
  }
  const uint64_t needed =
      kBuffersPerRun * size + publishers * settings_.ring_bytes;
  if (others + needed > settings_.budget) {
    return Exhausted(
        "run {} needs up to {} ({} copies of {}, and {} for each publisher), "
        "but the sidecar's budget is {} and other runs take {}: raise "
        "--memory-budget{}",
        Quoted(run), FormatBytes(needed), kBuffersPerRun, FormatBytes(size),
        FormatBytes(settings_.ring_bytes), FormatBytes(settings_.budget),
        FormatBytes(others),
        settings_.location == Location::kGpu
            ? ", or keep the versions off the GPU with --hold host "
              "(UNSTICK_HOLD=host)"
            : "");
  }
  return needed;
}

absl::Status WeightStore::CheckBudget(const std::string& run, uint64_t size) {
  const std::lock_guard lock(mutex_);
  return Needed(run, size, 1).status();
}

absl::Status WeightStore::Reserve(const std::string& run, uint64_t size) {
  Pool& own = PoolOf(run);
  for (const auto& slab : own.slabs) size = std::max(size, slab->size());
  ASSIGN_OR_RETURN(own.reserved, Needed(run, size, own.publishers));
  return absl::OkStatus();
}

absl::StatusOr<double> WeightStore::PrepareDraft(
    const std::string& run, uint64_t draft,
    const std::shared_ptr<const Storage>& storage, Clock::time_point patience,
    const Cancelled& cancelled, const OnEviction& on_eviction) {
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(Reserve(run, storage->holding.size));
  Pool& pool = PoolOf(run);
  std::shared_ptr<Slab> taken;
  const Clock::time_point start = Clock::now();
  bool held_up = false;
  // Past `patience` this waits only for the sidecar's own passes.
  while (!Await(lock, changed_, After(1), cancelled, [&] {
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
  })) {
    if (cancelled()) return absl::CancelledError("the publisher has gone");
  }
  const double waited = held_up ? SecondsSince(start) : 0;
  if (taken == nullptr) return waited;

  const std::shared_ptr<Slab> current = pool.Find(pool.retain.current());
  taken->draft = draft;
  taken->storage = storage;
  taken->comparable = current && current->draft != pool.restoring &&
                      current->storage->IsLaidOutLike(*storage);
  RETURN_IF_ERROR(GiveBuffer(lock, pool, taken));
  return waited;
}

absl::Status WeightStore::GiveBuffer(std::unique_lock<std::mutex>& lock,
                                     Pool& pool,
                                     const std::shared_ptr<Slab>& taken) {
  taken->used = Clock::now();
  if (taken->buffer != nullptr) return absl::OkStatus();

  // Allocation takes long, and readers must not wait for it.
  ++taken->pins;
  const Location location = taken->is_extra() ? Location::kHost : location_;
  lock.unlock();
  // An extra one is not sealed, so that its pages can be freed under idle
  // clients.
  auto buffer = device_.Allocate(
      taken->size(), location,
      taken->is_extra() ? ClientAccess::kWritable : ClientAccess::kReadOnly);
  lock.lock();
  --taken->pins;
  changed_.notify_all();
  if (buffer.ok()) {
    taken->buffer = *std::move(buffer);
    return absl::OkStatus();
  }
  std::erase(pool.slabs, taken);
  return buffer.status();
}

absl::StatusOr<WeightStore::DraftAccess> WeightStore::AccessDraft(
    const std::string& run, uint64_t draft) {
  const std::lock_guard lock(mutex_);
  const Pool& pool = PoolOf(run);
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
  const std::lock_guard lock(mutex_);
  const Pool& pool = PoolOf(run);
  const std::shared_ptr<Slab> slab = pool.Find(draft);
  if (slab != nullptr && slab->buffer != nullptr && draft != pool.restoring) {
    return PinSlab(slab);
  }
  return TimedOut(
      "the load lost its lease: that ran out, or the trainer had waited long "
      "enough for the buffer");
}

absl::Status WeightStore::MoveTo(Location location) {
  const std::lock_guard one_at_a_time(moving_);
  std::vector<std::tuple<Pool*, std::shared_ptr<Slab>, Pin>> misplaced;
  {
    const std::lock_guard lock(mutex_);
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
    std::unique_lock lock(mutex_);
    std::shared_ptr<SharedBuffer> to = std::exchange(pool->parked, nullptr);
    lock.unlock();
    // A load that began before it was parked may still be reading it.
    if (to.use_count() != 1 || to->size() != slab->size() ||
        to->location() != location) {
      ASSIGN_OR_RETURN(to, device_.Allocate(slab->size(), location,
                                            ClientAccess::kReadOnly));
    }
    RETURN_IF_ERROR(CopyBuffer(device_, *pin->buffer, *to, slab->size()));
    lock.lock();
    std::swap(slab->buffer, to);
    if (to->location() == Location::kHost) pool->parked = to;
  }
  return absl::OkStatus();
}

}  // namespace unstick
