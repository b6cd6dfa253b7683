// How the weight store shares its budget among runs, and which give way.
#include <algorithm>
#include <utility>

#include "base/text.h"
#include "bridge/sidecar/weight_pool.h"

namespace unstick {

WeightStore::Share WeightStore::ShareOfOthers(const std::string& run) const {
  Share share;
  for (const auto& [name, pool] : pools_) {
    if (name == run) continue;
    share.bytes += pool->BytesOfBudget();
    share.runs += pool->slabs.empty() ? 0 : 1;
  }
  return share;
}

uint64_t WeightStore::Needed(const Pool& pool, uint64_t size,
                             uint64_t publishers) const {
  for (const auto& slab : pool.slabs) {
    if (!slab->secured) size = std::max(size, slab->size());
  }
  return kBuffersPerRun * size + pool.SecuredBytes() +
         publishers * settings_.ring_bytes;
}

bool WeightStore::Fits(const Pool& pool, uint64_t needed, Share others) const {
  return others.bytes + needed <= settings_.budget &&
         (others.runs < settings_.most_runs || !pool.slabs.empty());
}

absl::Status WeightStore::CheckFits(const std::string& run, const Pool& pool,
                                    uint64_t size, uint64_t publishers) const {
  const Share others = ShareOfOthers(run);
  const uint64_t needed = Needed(pool, size, publishers);
  if (Fits(pool, needed, others)) return absl::OkStatus();
  if (others.bytes + needed <= settings_.budget) {
    return Exhausted(
        "the sidecar holds {}, which is all that its limit on open files "
        "allows: raise `ulimit -n`, or end some with `unstick runs delete`",
        Counted(others.runs, "run"));
  }
  const uint64_t pinned = pool.SecuredBytes();
  const uint64_t copies = needed - pinned - publishers * settings_.ring_bytes;
  return Exhausted(
      "run {} needs up to {} ({} copies of {}, {}and {} for each publisher), "
      "but the sidecar's budget is {} and other runs take {}: raise "
      "--memory-budget{}{}",
      Quoted(run), FormatBytes(needed), kBuffersPerRun,
      FormatBytes(copies / kBuffersPerRun),
      pinned > 0 ? FormatBytes(pinned) + " for pinned versions, " : "",
      FormatBytes(settings_.ring_bytes), FormatBytes(settings_.budget),
      FormatBytes(others.bytes),
      others.bytes > 0 ? ", or end some with `unstick runs delete`" : "",
      settings_.location == Location::kGpu
          ? ", or keep the versions off the GPU with --hold host "
            "(UNSTICK_HOLD=host)"
          : "");
}

absl::Status WeightStore::CheckBudget(const std::string& run, uint64_t size) {
  const MutexLock lock(mutex_);
  return CheckFits(run, *PoolOf(run), size, 1);
}

absl::Status WeightStore::Reserve(const std::string& run, uint64_t size) {
  Pool& own = *PoolOf(run);
  RETURN_IF_ERROR(CheckFits(run, own, size, own.publishers));
  own.reserved = Needed(own, size, own.publishers);
  return absl::OkStatus();
}

absl::Status WeightStore::Secure(const std::string& run, Slab& slab) {
  if (std::exchange(slab.secured, true) || slab.is_extra())
    return absl::OkStatus();
  Pool& pool = *PoolOf(run);
  // A trainer that is away must still fit when it is back.
  absl::Status room =
      CheckFits(run, pool, slab.size(), std::max(pool.publishers, 1U));
  slab.secured = room.ok();
  if (room.ok() && pool.reserved > 0)
    pool.reserved = Needed(pool, slab.size(), pool.publishers);
  return room;
}

absl::Status WeightStore::SecurePinned(const std::string& run, uint64_t draft) {
  const MutexLock lock(mutex_);
  const std::shared_ptr<Slab> slab = PoolOf(run)->Find(draft);
  if (slab == nullptr) return NotFound("a step has just taken its buffer");
  // Its files may have been found to be enough.
  if (!PoolOf(run)->HasPinnedVersion(*slab)) return absl::OkStatus();
  return Secure(run, *slab);
}

std::vector<v1::Eviction> WeightStore::MakeRoom(const std::string& run,
                                                uint64_t size) {
  Pool::Slabs freed;  // After the lock.
  const MutexLock lock(mutex_);
  const Pool& own = *PoolOf(run);
  const uint64_t needed = Needed(own, size, own.publishers);
  if ((own.retain.unused() && own.publishers == 0) ||
      Fits(own, needed, ShareOfOthers(run))) {
    return {};
  }
  std::vector<Pool*> willing;
  for (const auto& [name, pool] : pools_) {
    if (name == run || pool->publishers > 0) continue;
    pool->Shrink(freed);
    if (pool->MayGiveWay()) willing.push_back(pool.get());
  }
  // Those that lose nothing go first, and then the oldest.
  std::ranges::sort(willing, {}, [](const Pool* pool) {
    return std::pair(!pool->retain.on_disk(), pool->retain.current());
  });
  Share others = ShareOfOthers(run);
  size_t count = 0;
  for (; count < willing.size() && !Fits(own, needed, others); ++count) {
    others.bytes -= willing[count]->BytesOfBudget();
    --others.runs;
  }
  if (!Fits(own, needed, others)) return {};

  std::vector<v1::Eviction> evictions;
  for (Pool* pool : std::span(willing).first(count)) {
    v1::Eviction& eviction = evictions.emplace_back();
    eviction.set_run(pool->retain.run());
    eviction.set_draft(pool->retain.current());
    eviction.set_gave_way(fmt::format(
        "run {} was not in use, and has left memory to make room for run {}; "
        "its current version {}",
        Quoted(eviction.run()), Quoted(run),
        pool->retain.on_disk()
            ? "is read from disk when it is wanted"
            : "was not on disk, and is LOST until it is published again"));
    pool->gave_way = eviction;
    freed.insert(freed.end(), pool->slabs.begin(), pool->slabs.end());
    pool->slabs.clear();
  }
  return evictions;
}

std::vector<v1::Eviction> WeightStore::UnconfirmedEvictions() {
  const MutexLock lock(mutex_);
  std::vector<v1::Eviction> all;
  for (const auto& [run, pool] : pools_) {
    if (const auto& one = pool->gave_way) all.push_back(*one);
  }
  return all;
}

}  // namespace unstick
