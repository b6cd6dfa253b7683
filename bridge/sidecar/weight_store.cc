#include "bridge/sidecar/weight_store.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <set>
#include <utility>

#include "base/text.h"

namespace unstick {

struct WeightStore::Slab {
  bool IsLeased() const {
    return !lease_ends.empty() && *lease_ends.rbegin() > Clock::now();
  }
  void EndLeases() {
    version = nullptr;
    lease_ends.clear();
  }

  uint64_t id = 0;
  uint64_t size = 0;
  std::unique_ptr<SharedBuffer> buffer;  // Null while it is being allocated.
  std::shared_ptr<const StoredVersion> version;
  std::multiset<Clock::time_point> lease_ends;
  int pins = 0;
};

struct WeightStore::Pool {
  bool IsFree(const std::shared_ptr<Slab>& slab) const {
    return slab != current && slab != next && slab->pins == 0 &&
           !slab->IsLeased();
  }

  uint64_t Bytes() const {
    uint64_t bytes = 0;
    for (const auto& slab : slabs) bytes += slab->size;
    return bytes;
  }

  // Frees what the run's next draft could not use.
  void Trim() {
    const Storage* wanted = draft != 0 ? storage.get() : nullptr;
    if (draft == 0 && current != nullptr) {
      wanted = current->version->storage.get();
    }
    std::erase_if(slabs, [&](const auto& slab) {
      return IsFree(slab) && (wanted == nullptr || slab->size != wanted->size);
    });
  }

  // A slab for the draft, perhaps with no buffer yet. Null if all are busy.
  std::shared_ptr<Slab> Take() {
    Trim();
    for (const auto& slab : slabs) {
      if (IsFree(slab)) return slab;
    }
    if (slabs.size() == kBuffersPerRun) return nullptr;
    slabs.push_back(std::make_shared<Slab>());
    slabs.back()->size = storage->size;
    return slabs.back();
  }

  // Null unless every slab but the current one is leased.
  Slab* OldestLeased() const {
    Slab* oldest = nullptr;
    for (const auto& slab : slabs) {
      if (slab == current) continue;
      if (!slab->IsLeased()) return nullptr;
      if (oldest == nullptr ||
          slab->version->record.number() < oldest->version->record.number()) {
        oldest = slab.get();
      }
    }
    return oldest;
  }

  std::vector<std::shared_ptr<Slab>> slabs;
  std::shared_ptr<Slab> current;
  std::shared_ptr<Slab> next;  // The draft's.
  uint64_t draft = 0;
  std::shared_ptr<const Storage> storage;  // Of the latest draft.
  bool comparable = false;                 // With the current version.
  uint64_t reserved = 0;
};

WeightStore::Lease::Lease(WeightStore& store, const std::shared_ptr<Slab>& slab,
                          double seconds)
    : store_(store),
      slab_(slab),
      version_(slab->version),
      buffer_id_(slab->id),
      seconds_(seconds),
      end_(After(seconds)) {
  slab->lease_ends.insert(end_);
}

WeightStore::Lease::~Lease() {
  const std::lock_guard lock(store_.mutex_);
  const std::shared_ptr<Slab> slab = slab_.lock();
  if (slab == nullptr || slab->version != version_) return;
  slab->lease_ends.erase(slab->lease_ends.find(end_));
  store_.changed_.notify_all();
}

absl::StatusOr<WeightStore::Pin> WeightStore::Lease::Access() {
  const std::lock_guard lock(store_.mutex_);
  const uint64_t number = version_->record.number();
  if (Clock::now() >= end_) {
    return TimedOut("the load of version {} outlived its lease of {} s", number,
                    seconds_);
  }
  const std::shared_ptr<Slab> slab = slab_.lock();
  if (slab == nullptr || slab->version != version_) {
    return TimedOut(
        "the load of version {} lost its lease: the trainer had waited long "
        "enough for its buffer",
        number);
  }
  return store_.PinSlab(slab);
}

WeightStore::WeightStore(Device& device, uint64_t budget, uint64_t ring_bytes)
    : device_(device), budget_(budget), ring_bytes_(ring_bytes) {}

WeightStore::~WeightStore() = default;

WeightStore::Pool& WeightStore::PoolOf(const std::string& run) {
  std::unique_ptr<Pool>& pool = pools_[run];
  if (pool == nullptr) pool = std::make_unique<Pool>();
  return *pool;
}

WeightStore::Pin WeightStore::PinSlab(const std::shared_ptr<Slab>& slab) {
  ++slab->pins;
  return {slab->buffer.get(), [this, slab](const SharedBuffer*) {
            const std::lock_guard lock(mutex_);
            --slab->pins;
            changed_.notify_all();
          }};
}

uint64_t WeightStore::BytesInUse() {
  const std::lock_guard lock(mutex_);
  uint64_t bytes = 0;
  for (const auto& [run, pool] : pools_) bytes += pool->Bytes();
  return bytes;
}

absl::Status WeightStore::Reserve(const std::string& run,
                                  const Manifest& manifest,
                                  uint32_t publishers) {
  uint64_t size = StorageSize(manifest);
  const std::lock_guard lock(mutex_);
  uint64_t others = 0;
  for (const auto& [name, pool] : pools_) {
    if (name != run) {
      others += std::max(pool->reserved, pool->Bytes());
      continue;
    }
    for (const auto& slab : pool->slabs) size = std::max(size, slab->size);
  }
  const uint64_t needed = kBuffersPerRun * size + publishers * ring_bytes_;
  if (others + needed > budget_) {
    return Exhausted(
        "run {} needs up to {} ({} copies of {}, and {} for each publisher), "
        "but the sidecar's budget is {} and other runs take {}: raise "
        "--memory-budget",
        Quoted(run), FormatBytes(needed), kBuffersPerRun, FormatBytes(size),
        FormatBytes(ring_bytes_), FormatBytes(budget_), FormatBytes(others));
  }
  PoolOf(run).reserved = needed;
  return absl::OkStatus();
}

void WeightStore::Unreserve(const std::string& run) {
  const std::lock_guard lock(mutex_);
  Pool& pool = PoolOf(run);
  pool.reserved = 0;
  pool.Trim();
  if (pool.slabs.empty() && pool.storage == nullptr) pools_.erase(run);
}

void WeightStore::OpenDraft(const std::string& run, uint64_t draft,
                            std::shared_ptr<const Definition> definition) {
  const std::lock_guard lock(mutex_);
  Pool& pool = PoolOf(run);
  pool.draft = draft;
  if (pool.storage == nullptr || pool.storage->definition != definition) {
    pool.storage = std::make_shared<const Storage>(std::move(definition));
  }
  const Storage* held =
      pool.current != nullptr ? pool.current->version->storage.get() : nullptr;
  pool.comparable =
      held == pool.storage.get() ||
      (held != nullptr && Differences(held->definition->manifest,
                                      pool.storage->definition->manifest)
                              .empty());
}

absl::Status WeightStore::PrepareDraft(const std::string& run, uint64_t draft,
                                       Clock::time_point patience,
                                       const Cancelled& cancelled) {
  std::unique_lock lock(mutex_);
  Pool& pool = PoolOf(run);
  std::shared_ptr<Slab> taken;
  // Past `patience` this waits only for the sidecar's own passes.
  while (!Await(lock, changed_, After(1), cancelled, [&] {
    if (pool.draft != draft) return true;
    if (pool.next != nullptr) return pool.next->buffer != nullptr;
    taken = pool.Take();
    Slab* oldest = taken == nullptr ? pool.OldestLeased() : nullptr;
    if (oldest != nullptr && Clock::now() >= patience) {
      spdlog::warn("run {}: ending the leases on version {} to make room",
                   Quoted(run), oldest->version->record.number());
      oldest->EndLeases();
      taken = pool.Take();
    }
    return taken != nullptr;
  })) {
    if (cancelled()) return absl::CancelledError("the publisher has gone");
  }
  if (taken == nullptr) return absl::OkStatus();

  taken->EndLeases();
  pool.next = taken;
  changed_.notify_all();
  if (taken->buffer != nullptr) return absl::OkStatus();

  // Allocation takes long, and readers must not wait for it.
  ++taken->pins;
  lock.unlock();
  auto buffer = device_.Allocate(taken->size, ClientAccess::kReadOnly);
  lock.lock();
  --taken->pins;
  changed_.notify_all();
  if (!buffer.ok()) {
    if (pool.next == taken) pool.next = nullptr;
    std::erase(pool.slabs, taken);
    return buffer.status();
  }
  taken->buffer = *std::move(buffer);
  taken->id = ++last_buffer_id_;
  return absl::OkStatus();
}

absl::StatusOr<WeightStore::DraftAccess> WeightStore::AccessDraft(
    const std::string& run, uint64_t draft) {
  const std::lock_guard lock(mutex_);
  const Pool& pool = PoolOf(run);
  if (pool.draft != draft || pool.next == nullptr ||
      pool.next->buffer == nullptr) {
    return Refused("the step has ended");
  }
  return DraftAccess{pool.storage, PinSlab(pool.next),
                     pool.comparable ? PinSlab(pool.current) : nullptr};
}

void WeightStore::DiscardDraft(const std::string& run) {
  const std::lock_guard lock(mutex_);
  Pool& pool = PoolOf(run);
  pool.draft = 0;
  pool.next = nullptr;
  pool.Trim();
  changed_.notify_all();
}

void WeightStore::InstallDraft(const v1::Version& version,
                               std::vector<Digest> tensor_digests) {
  const std::lock_guard lock(mutex_);
  Pool& pool = PoolOf(version.run());
  StoredVersion stored = {version, pool.storage, std::move(tensor_digests)};
  stored.record.set_weights_held(true);
  pool.draft = 0;
  pool.current = std::exchange(pool.next, nullptr);
  pool.current->version = std::make_shared<StoredVersion>(std::move(stored));
  pool.Trim();
}

std::shared_ptr<WeightStore::Slab> WeightStore::FindHeld(const std::string& run,
                                                         uint64_t version) {
  const auto pool = pools_.find(run);
  if (pool == pools_.end()) return nullptr;
  for (const auto& slab : pool->second->slabs) {
    if ((slab == pool->second->current || slab->IsLeased()) &&
        slab->version->record.number() == version) {
      return slab;
    }
  }
  return nullptr;
}

bool WeightStore::Holds(const std::string& run, uint64_t version) {
  const std::lock_guard lock(mutex_);
  return FindHeld(run, version) != nullptr;
}

std::unique_ptr<WeightStore::Lease> WeightStore::LeaseVersion(
    const std::string& run, uint64_t version, double seconds) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Slab> slab = FindHeld(run, version);
  if (slab == nullptr) return nullptr;
  return std::make_unique<Lease>(*this, slab, seconds);
}

}  // namespace unstick
