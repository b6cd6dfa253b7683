#include "bridge/coordinator/subscribers.h"

#include <algorithm>
#include <tuple>

#include "base/text.h"
#include "proto/sync_words.h"

namespace unstick {
namespace {

constexpr int kMostDisconnected = 1024;

auto Identity(const Subscribers::Row& row) {
  return std::tuple<const std::string&, const std::string&, uint32_t>(
      row.run, row.status.name(), row.status.rank());
}

bool IsNamed(const Subscribers::Row& row, const std::string& run,
             const std::string& name) {
  return row.run == run && row.status.name() == name;
}

}  // namespace

void ForgetHeld(v1::SubscriberStatus& status) {
  status.clear_held();
  status.clear_held_step();
  status.clear_lag_from();
  status.set_verification(v1::VERIFICATION_UNVERIFIED);
}

uint64_t Subscribers::Add(const std::string& run,
                          const v1::SubscriberStatus& status) {
  uint64_t id = 0;
  {
    const MutexLock lock(mutex_);
    std::erase_if(rows_, [&](const auto& item) {
      const v1::SubscriberStatus& old = item.second.status;
      return !old.connected() && IsNamed(item.second, run, status.name()) &&
             (old.rank() == status.rank() || old.rank() >= status.world_size());
    });
    id = ++last_id_;
    rows_[id] = {run, status, Clock::now()};
    rows_[id].status.set_connected(true);
  }
  Update(id, status);
  return id;
}

void Subscribers::Update(uint64_t id, const v1::SubscriberStatus& status,
                         Readers readers) {
  const MutexLock lock(mutex_);
  Row& row = rows_.at(id);
  if (row.status.waiting()) row.since = Clock::now();
  row.status = status;
  row.readers = std::move(readers);
  row.status.set_connected(true);
  *row.status.mutable_last_seen() = TimestampNow();
}

void Subscribers::Leave(uint64_t id) {
  const MutexLock lock(mutex_);
  Row& leaving = rows_.at(id);
  leaving.status.set_connected(false);
  leaving.status.set_waiting(false);
  const bool replaced = std::any_of(
      rows_.upper_bound(id), rows_.end(),
      [&](auto& item) { return Identity(item.second) == Identity(leaving); });
  if (dismissed_.erase(id) > 0 || replaced || leaving.status.name().empty()) {
    rows_.erase(id);
  }

  const auto gone = [](auto& item) { return !item.second.status.connected(); };
  if (std::count_if(rows_.begin(), rows_.end(), gone) > kMostDisconnected) {
    rows_.erase(std::find_if(rows_.begin(), rows_.end(), gone));
  }
}

void Subscribers::Dismiss(const std::string& run, const std::string& name) {
  const MutexLock lock(mutex_);
  std::erase_if(rows_, [&](const auto& item) {
    return IsNamed(item.second, run, name) && !item.second.status.connected();
  });
  for (const auto& [id, row] : rows_) {
    if (IsNamed(row, run, name)) dismissed_.insert(id);
  }
}

void Subscribers::ForgetRun(const std::string& run) {
  const MutexLock lock(mutex_);
  std::erase_if(rows_, [&](const auto& item) {
    return item.second.run == run && !item.second.status.connected();
  });
  for (auto& [id, row] : rows_) {
    if (row.run != run) continue;
    ForgetHeld(row.status);
    dismissed_.insert(id);
  }
}

std::map<std::string, uint32_t> Subscribers::Connected() const {
  const MutexLock lock(mutex_);
  std::map<std::string, uint32_t> counts;
  for (const auto& [id, row] : rows_) {
    if (row.status.connected()) ++counts[row.run];
  }
  return counts;
}

std::vector<Subscribers::Row> Subscribers::Snapshot() const {
  const MutexLock lock(mutex_);
  std::vector<Row> rows;
  rows.reserve(rows_.size());
  for (const auto& [id, row] : rows_) rows.push_back(row);
  std::stable_sort(rows.begin(), rows.end(),
                   [](auto& a, auto& b) { return Identity(a) < Identity(b); });
  return rows;
}

std::vector<Subscribers::Entry> Subscribers::Named(
    const std::string& run, const std::string& name) const {
  const MutexLock lock(mutex_);
  std::vector<Entry> entries;
  for (const auto& [id, row] : rows_) {
    if (IsNamed(row, run, name)) entries.emplace_back(row.run, row.status);
  }
  return entries;
}

Readers Subscribers::ReadersOf(const std::string& run,
                               const std::string& name) const {
  const MutexLock lock(mutex_);
  Readers all = {.copies_suffice = true};
  for (const auto& [id, row] : rows_) {
    if (!IsNamed(row, run, name) || !row.status.connected()) continue;
    const std::vector<SubscriptionId>& own = row.readers.subscriptions;
    all.subscriptions.insert(all.subscriptions.end(), own.begin(), own.end());
    all.copies_suffice &= row.readers.copies_suffice;
  }
  return all;
}

std::vector<std::string> Subscribers::LoadingBelow(const std::string& run,
                                                   uint64_t version) const {
  const MutexLock lock(mutex_);
  std::set<std::string> names;
  for (const auto& [id, row] : rows_) {
    if (row.run != run || row.status.loading() == 0 ||
        row.status.loading() >= version)
      continue;
    names.insert(row.status.name().empty() ? "a subscriber with no name"
                                           : Quoted(row.status.name()));
  }
  return {names.begin(), names.end()};
}

}  // namespace unstick
