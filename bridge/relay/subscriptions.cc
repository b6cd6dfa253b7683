#include "bridge/relay/subscriptions.h"

#include <algorithm>
#include <optional>
#include <tuple>
#include <utility>

#include "base/text.h"
#include "proto/convert_cluster.h"

namespace unstick {
namespace {

// The newest version, and the next as it arrives. Each subscriber may be
// reading one more.
constexpr size_t kLeastCopies = 2;

using Copies = std::vector<std::shared_ptr<Copy>>;

std::shared_ptr<Copy> LastWhole(const Copies& copies, uint64_t draft) {
  for (auto copy = copies.rbegin(); copy != copies.rend(); ++copy) {
    if ((*copy)->draft == draft && (*copy)->state == Copy::State::kWhole)
      return *copy;
  }
  return nullptr;
}

// Takes out the copy whose buffer the next one should have, if any.
std::shared_ptr<Copy> TakeOldest(Copies& copies,
                                 const v1::Order::Arrival& arrival,
                                 size_t room) {
  std::vector<const Copy*> kept;
  for (const uint64_t draft : arrival.keep())
    kept.push_back(LastWhole(copies, draft).get());
  const auto cost = [&](const std::shared_ptr<Copy>& copy) {
    const bool whole = copy->state == Copy::State::kWhole;
    const bool in_use = std::ranges::count(kept, copy.get()) > 0 ||
                        (!whole && copy->state != Copy::State::kGone);
    return std::tuple(in_use, whole && copy.use_count() > 1, whole);
  };
  const auto oldest = std::ranges::min_element(copies, {}, cost);
  if (oldest == copies.end()) return nullptr;
  const auto [in_use, is_read, whole] = cost(*oldest);
  if (in_use || (is_read && copies.size() < room)) return nullptr;
  std::shared_ptr<Copy> taken = std::move(*oldest);
  copies.erase(oldest);
  taken->state = Copy::State::kGone;
  return taken;
}

}  // namespace

struct Subscriptions::Entry {
  uint64_t number = 0;
  std::string run;
  uint64_t definition_number = 0;
  std::shared_ptr<const Definition> definition;
  std::string slices;
  std::optional<Window> window = {};

  size_t shares = 1;
  std::vector<std::shared_ptr<const void>> room = {};  // One for each copy.
  Copies copies = {};                                  // By round.
  absl::Status ended = {};
  uint64_t failures = 0;
  // The latest few, by draft, each with the count that it made.
  std::map<uint64_t, std::pair<uint64_t, absl::Status>> failed = {};
};

Subscriptions::Share::Share(Subscriptions& all, std::shared_ptr<Entry> entry)
    : all_(all), entry_(std::move(entry)), failures_seen_(entry_->failures) {}

Subscriptions::Share::~Share() {
  const MutexLock lock(all_.mutex_);
  if (--entry_->shares == 0) all_.End(*entry_, absl::CancelledError());
}

uint64_t Subscriptions::Share::number() const { return entry_->number; }

bool Subscriptions::Share::HasEnded() const {
  const MutexLock lock(all_.mutex_);
  return !entry_->ended.ok();
}

void Subscriptions::Share::ForgetFailures() {
  const MutexLock lock(all_.mutex_);
  failures_seen_ = entry_->failures;
}

absl::StatusOr<std::shared_ptr<const Copy>> Subscriptions::Share::Await(
    uint64_t draft, Clock::time_point deadline) {
  const MutexLock lock(all_.mutex_);
  std::shared_ptr<const Copy> copy;
  absl::Status failure;
  all_.mutex_.Await(deadline, [&] {
    copy = LastWhole(entry_->copies, draft);
    if (copy != nullptr) return true;
    failure = entry_->ended;
    const auto failed = entry_->failed.find(draft);
    if (failed != entry_->failed.end() && failed->second.first > failures_seen_)
      failure.Update(failed->second.second);
    return !failure.ok();
  });
  RETURN_IF_ERROR(failure);
  return copy;
}

std::shared_ptr<Subscriptions::Entry> Subscriptions::NewEntry(
    const Slices& slices, std::string serialized) {
  auto entry = std::make_shared<Entry>(
      Entry{++last_number_, slices.run, slices.definition_number,
            slices.definition, std::move(serialized)});
  if (tell_) {
    entries_[entry->number] = entry;
  } else {
    entry->ended = Unavailable("lost the coordinator");
  }
  return entry;
}

void Subscriptions::Announce(const Entry& entry, bool with_slices) {
  if (!entry.ended.ok()) return;
  v1::ConnectMemberRequest request;
  v1::Subscription& message = *request.mutable_subscribe();
  message.mutable_name()->set_run(entry.run);
  message.mutable_name()->set_number(entry.number);
  message.set_definition(entry.definition_number);
  if (with_slices) message.set_slices(entry.slices);
  message.set_room(entry.window ? 1 : entry.room.size());
  if (entry.window) message.set_window_of(entry.window->draft);
  tell_(std::move(request));
}

absl::StatusOr<std::unique_ptr<Subscriptions::Share>> Subscriptions::Subscribe(
    const Slices& slices) {
  std::string serialized = Serialized(slices.extents);
  const uint64_t size = slices.extents.size;
  const MutexLock lock(mutex_);
  for (const auto& [number, entry] : entries_) {
    if (entry->window || !entry->ended.ok() ||
        entry->definition_number != slices.definition_number ||
        entry->slices != serialized) {
      continue;
    }
    ++entry->shares;
    auto share = std::make_unique<Share>(*this, entry);
    if (entry->room.size() >= kLeastCopies + entry->shares) return share;
    if (auto more = store_.SetAside(size)) {
      entry->room.push_back(std::move(more));
      Announce(*entry, /*with_slices=*/false);
    }
    return share;
  }
  std::vector<std::shared_ptr<const void>> room;
  for (size_t i = 0; i <= kLeastCopies; ++i)
    room.push_back(store_.SetAside(size));
  std::erase(room, nullptr);
  if (room.size() < kLeastCopies) {
    return Exhausted("--memory-budget has no room for {} copies of {}",
                     kLeastCopies, FormatBytes(size));
  }
  const std::shared_ptr<Entry> entry = NewEntry(slices, std::move(serialized));
  entry->room = std::move(room);
  Announce(*entry, /*with_slices=*/true);
  return std::make_unique<Share>(*this, entry);
}

std::unique_ptr<Subscriptions::Share> Subscriptions::Subscribe(
    const Slices& slices, Window window) {
  std::string serialized = Serialized(slices.extents);
  const MutexLock lock(mutex_);
  const std::shared_ptr<Entry> entry = NewEntry(slices, std::move(serialized));
  entry->window = std::move(window);
  Announce(*entry, /*with_slices=*/true);
  return std::make_unique<Share>(*this, entry);
}

void Subscriptions::End(Entry& entry, const absl::Status& reason) {
  if (!entry.ended.ok()) return;
  entry.ended = reason;
  entry.room.clear();
  mutex_.NotifyAll();
  if (!tell_) return;
  v1::ConnectMemberRequest request;
  request.mutable_unsubscribe()->set_run(entry.run);
  request.mutable_unsubscribe()->set_number(entry.number);
  tell_(std::move(request));
}

void Subscriptions::Resume(Tell tell) {
  const MutexLock lock(mutex_);
  tell_ = std::move(tell);
}

void Subscriptions::Suspend(const absl::Status& reason) {
  std::vector<Copies> freed;  // After the lock.
  const MutexLock lock(mutex_);
  tell_ = nullptr;
  for (const auto& [number, entry] : std::exchange(entries_, {})) {
    End(*entry, reason);
    freed.push_back(std::exchange(entry->copies, {}));
  }
}

void Subscriptions::Obey(const v1::ConnectMemberResponse& order) {
  constexpr size_t kMostFailures = 64;
  Copies freed;  // After the lock.
  const MutexLock lock(mutex_);
  const auto found = entries_.find(
      order.has_forget() ? order.forget() : order.undelivered().subscription());
  if (found == entries_.end()) return;
  Entry& entry = *found->second;
  if (order.has_forget()) {
    freed.swap(entry.copies);
    entries_.erase(found);
    return;
  }
  if (entry.failed.size() >= kMostFailures)
    entry.failed.erase(entry.failed.begin());
  entry.failed[order.undelivered().draft()] = {
      ++entry.failures, FromProto(order.undelivered().failure())};
  mutex_.NotifyAll();
}

absl::StatusOr<std::shared_ptr<Copy>> Subscriptions::BeginArrival(
    const v1::Order& order, const v1::Order::Arrival& arrival,
    std::shared_ptr<const Holding> layout) {
  auto copy = std::make_shared<Copy>();
  copy->draft = order.draft();
  copy->round = order.round();
  copy->digests.resize(layout->extents.size());
  copy->layout = std::move(layout);
  const uint64_t size = copy->layout->size;
  std::shared_ptr<Entry> entry;
  std::shared_ptr<Copy> oldest;
  Window window;
  {
    const MutexLock lock(mutex_);
    const auto found = entries_.find(arrival.subscription());
    if (found == entries_.end())
      return Internal("an order names no subscription");
    entry = found->second;
    if (std::optional<Window>& unused = entry->window) {
      // Only the first round gets the area. If it is given up it may still
      // write there, or be read there, and the area then goes on to a later
      // window.
      window = std::exchange(*unused, {unused->draft});
    } else {
      oldest = TakeOldest(entry->copies, arrival, entry->room.size());
    }
  }
  const std::shared_ptr<Staging::Area>& area = window.area;
  if (oldest != nullptr && oldest->buffer->size() >= size)
    copy->buffer = oldest->buffer;
  oldest = nullptr;
  if (area != nullptr) {
    ASSIGN_OR_RETURN(copy->buffer,
                     area->Get(std::max(size, window.size), window.location));
  } else if (copy->buffer == nullptr) {
    ASSIGN_OR_RETURN(copy->buffer, device_.Allocate(size, Location::kHost,
                                                    ClientAccess::kWritable));
  }
  const MutexLock lock(mutex_);
  entry->copies.insert(
      std::ranges::upper_bound(entry->copies, copy->round, {}, &Copy::round),
      copy);
  return copy;
}

void Subscriptions::Advance(Copy& copy, Copy::State state) {
  const MutexLock lock(mutex_);
  copy.state = state;
  mutex_.NotifyAll();
}

std::shared_ptr<const Copy> Subscriptions::Find(uint64_t subscription,
                                                uint64_t draft,
                                                uint64_t round) {
  const MutexLock lock(mutex_);
  const auto entry = entries_.find(subscription);
  if (entry == entries_.end()) return nullptr;
  const Copies& copies = entry->second->copies;
  if (round == 0) return LastWhole(copies, draft);
  const auto copy = std::ranges::find(copies, round, &Copy::round);
  return copy != copies.end() ? *copy : nullptr;
}

absl::StatusOr<std::shared_ptr<const Definition>> Subscriptions::DefinitionOf(
    uint64_t subscription) {
  const MutexLock lock(mutex_);
  const auto entry = entries_.find(subscription);
  if (entry == entries_.end())
    return Internal("an order names no subscription");
  return entry->second->definition;
}

void Subscriptions::EndRun(const std::string& run) {
  const MutexLock lock(mutex_);
  for (const auto& [number, entry] : entries_) {
    if (entry->run == run) End(*entry, Unavailable("the run has been deleted"));
  }
}

void Subscriptions::YieldToTrainers() {
  if (!store_.IsOverdrawn()) return;
  const MutexLock lock(mutex_);
  for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
    if (entry->second->room.empty()) continue;
    return End(*entry->second,
               Unavailable("a trainer needs the memory of the stored slices"));
  }
}

uint64_t Subscriptions::BytesInUse() {
  const MutexLock lock(mutex_);
  uint64_t bytes = 0;
  for (const auto& [number, entry] : entries_) {
    if (entry->window) continue;  // That is staging.
    for (const auto& copy : entry->copies) bytes += copy->buffer->size();
  }
  return bytes;
}

}  // namespace unstick
