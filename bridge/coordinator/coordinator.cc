#include "bridge/coordinator/coordinator.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "base/text.h"
#include "bridge/coordinator/lag.h"
#include "bridge/stats/statistics.h"

namespace unstick {
namespace {

bool IsLastToArrive(const Place& place) {
  // From the back, since ranks tend to come in order.
  const auto& connections = place.launch->connections();
  return std::all_of(
      connections.rbegin(), connections.rend(), [&](const auto& entry) {
        return entry.second == place.connection ||
               entry.second->state == RankConnection::State::kArrived;
      });
}

}  // namespace

Coordinator::Rank::~Rank() {
  const MutexLock lock(coordinator_.mutex_);
  coordinator_.AwaitTurn(run_.record().name);
  run_.Leave(place_);
  coordinator_.mutex_.NotifyAll();
}

v1::Retain Coordinator::Rank::Retain() const {
  const MutexLock lock(coordinator_.mutex_);
  return run_.holdings().retain();
}

absl::Status Coordinator::Rank::AwaitLeaving(RankConnection::State state,
                                             double timeout,
                                             const Cancelled& cancelled) {
  const RankConnection& connection = *place_.connection;
  const auto answered = [&] { return connection.state != state; };
  // A rank that must wait has no news, and waking the others for each one would
  // be quadratic.
  if (answered()) coordinator_.mutex_.NotifyAll();
  // Asking gRPC polls its sockets, which a short wait is spared.
  const Clock::time_point patience = After(0.05);
  const auto gone = [&] { return Clock::now() >= patience && cancelled(); };
  if (!coordinator_.mutex_.Await(After(timeout), gone, answered)) {
    if (cancelled()) return absl::CancelledError("the publisher has gone");
    coordinator_.AwaitTurn(run_.record().name);
    if (answered()) return absl::OkStatus();
    run_.TimeOut(place_, timeout);
    coordinator_.mutex_.NotifyAll();
  }
  return absl::OkStatus();
}

absl::StatusOr<Draft> Coordinator::Rank::Begin(Arrival arrival, double timeout,
                                               const Cancelled& cancelled) {
  const MutexLock lock(coordinator_.mutex_);
  coordinator_.AwaitTurn(run_.record().name);
  run_.Arrive(place_, std::move(arrival));
  // It may have turned latecomers away, and now wait for them.
  if (IsLastToArrive(place_)) coordinator_.mutex_.NotifyAll();
  RETURN_IF_ERROR(
      AwaitLeaving(RankConnection::State::kArrived, timeout, cancelled));
  return place_.connection->draft;
}

absl::StatusOr<v1::Version> Coordinator::Rank::Finish(
    Report report, double timeout, const Cancelled& cancelled) {
  const MutexLock lock(coordinator_.mutex_);
  coordinator_.AwaitTurn(run_.record().name);
  // This step may bring them back, under a record that is old.
  if (place_.connection->rank == 0) coordinator_.NoteIfGone(run_.record().name);
  run_.TakeReport(place_, std::move(report));
  if (place_.connection->state != RankConnection::State::kReported)
    coordinator_.WakeRounds();
  RETURN_IF_ERROR(
      AwaitLeaving(RankConnection::State::kReported, timeout, cancelled));
  ASSIGN_OR_RETURN(v1::Version version, place_.connection->verdict);
  if (!version.weights_held()) coordinator_.MarkHeld(version);
  return version;
}

Coordinator::Coordinator(Ledger ledger, Deletions deletions,
                         Statistics& statistics, const Options& options)
    : ledger_(std::move(ledger)),
      statistics_(statistics),
      cluster_(ledger_.id(), options.peer_timeout, std::move(deletions)),
      idle_after_(options.idle_after),
      rounds_(options.peer_timeout, std::bind_front(&Cluster::Post, &cluster_),
              std::bind_front(&Coordinator::HoldingsOf, this),
              [](const std::string& warning) { spdlog::warn("{}", warning); }) {
}

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Create(
    Ledger ledger, Statistics& statistics, const Options& options) {
  ASSIGN_OR_RETURN(auto records, ledger.ReadRuns());
  ASSIGN_OR_RETURN(Deletions deletions, ledger.ReadDeletions());
  // A crash may have come between the two.
  for (const auto& [name, incarnation] : deletions) {
    if (!records.contains(name) || records.at(name).definition == nullptr)
      statistics.ForgetRun(name);
  }
  std::unique_ptr<Coordinator> self(new Coordinator(
      std::move(ledger), std::move(deletions), statistics, options));
  {
    const MutexLock lock(self->mutex_);
    for (auto& [name, record] : records) self->AddRun(std::move(record));
    self->TendUsage();
  }
  self->timekeeper_ =
      std::jthread(std::bind_front(&Coordinator::KeepTime, self.get()));
  self->round_leader_ =
      std::jthread(std::bind_front(&Coordinator::LeadRounds, self.get()));
  self->disk_watcher_ =
      std::jthread(std::bind_front(&Coordinator::WatchDisks, self.get()));
  return self;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): it is moved.
RunState& Coordinator::AddRun(RunRecord record) {
  const std::string name = record.name;
  return runs_
      .try_emplace(name, std::move(record), ledger_, cluster_, statistics_,
                   std::bind_front(&Coordinator::WriteUnlocked, this))
      .first->second;
}

absl::Status Coordinator::WriteUnlocked(const RunState::Work& work) {
  absl::Status outcome = mutex_.Unlocked(work);
  mutex_.NotifyAll();
  return outcome;
}

bool Coordinator::ReadUnlocked(const std::string& run,
                               const std::function<void()>& read) {
  const uint64_t incarnation = runs_.at(run).record().incarnation;
  mutex_.Unlocked(read);
  return CurrentNumber(run) > 0 &&
         runs_.at(run).record().incarnation == incarnation;
}

RunState* Coordinator::AwaitTurn(const std::string& run) {
  mutex_.Await([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return runs_.contains(run) ? !runs_.at(run).is_writing()
                               : !deleting_.contains(run);
  });
  return runs_.contains(run) ? &runs_.at(run) : nullptr;
}

Holdings* Coordinator::HoldingsOf(const std::string& run) {
  return runs_.contains(run) ? &runs_.at(run).holdings() : nullptr;
}

void Coordinator::WakeRounds() {
  if (!rounds_.IsIdle()) cluster_.news().Push({});
}

void Coordinator::LeadRounds(const std::stop_token& stop) {
  constexpr double kTickSeconds = 0.02;
  // The rounds' clock stands still while this thread does, so that a pause or a
  // large schedule is not taken for a stall.
  constexpr std::chrono::milliseconds kLongestTick(200);
  Clock::time_point now = Clock::now();
  Clock::time_point last_tick = now;
  uint64_t changes = 0;
  uint64_t generation = 0;
  for (bool more = false; !stop.stop_requested();) {
    auto news = cluster_.news()
                    .Pop(After(more ? 0 : kTickSeconds))
                    .value_or(std::nullopt);
    const MutexLock lock(mutex_);
    const Clock::time_point tick = Clock::now();
    now += std::min<Clock::duration>(tick - std::exchange(last_tick, tick),
                                     kLongestTick);
    rounds_.SetTime(now);
    for (; news; news = cluster_.news().Pop({}).value_or(std::nullopt))
      rounds_.Take(*std::move(news));
    std::optional<Rounds::Uncompiled> uncompiled = rounds_.Advance();
    more = uncompiled.has_value();
    if (uncompiled) {
      auto compiled = mutex_.Unlocked([&] {
        return Compile(std::move(uncompiled->request), uncompiled->earlier);
      });
      rounds_.Install(std::move(compiled));
    }
    if (std::exchange(changes, rounds_.changes()) != rounds_.changes())
      mutex_.NotifyAll();
    const LinkState links = rounds_.Describe();
    cluster_.Show(links);
    if (links.generation <= generation) continue;
    generation = links.generation;
    spdlog::info("generation {} of the links has formed", generation);
  }
}

void Coordinator::KeepTime(const std::stop_token& stop) {
  Clock::time_point usage_due;
  while (SleepUnlessStopped(0.02, stop)) {
    cluster_.Tick();
    // Planning a large model must not hold up the next tick.
    if (!mutex_.TryLock()) continue;
    if (Clock::now() >= usage_due) {
      usage_due = After(0.2);
      TendUsage();
    }
    for (auto& [name, run] : runs_) {
      run.holdings().EndLeases(0);
      run.restorer().Tend();
    }
    mutex_.Unlock();
  }
}

absl::StatusOr<std::unique_ptr<Coordinator::Rank>> Coordinator::Join(
    Joiner joiner) {
  const MutexLock lock(mutex_);
  const std::string name = joiner.run;
  RunState* run = AwaitTurn(name);
  const uint64_t incarnation =
      run != nullptr ? run->record().incarnation : cluster_.IncarnationOf(name);
  if (joiner.resumed_epoch > 0 && joiner.resumed_epoch <= incarnation) {
    return ShutOut("this publisher is shut out: run {} has been deleted",
                   Quoted(name));
  }
  if (run == nullptr) {
    RunRecord record;
    record.name = name;
    record.incarnation = incarnation;
    run = &AddRun(std::move(record));
    // The disk may have been full when that was deleted.
    if (incarnation > 0) statistics_.ForgetRun(name);
  }
  absl::StatusOr<Place> place = run->Join(std::move(joiner));
  mutex_.NotifyAll();
  if (place.ok()) return std::make_unique<Rank>(*this, *run, *std::move(place));
  if (run->record().launches.empty() && run->record().definition == nullptr)
    runs_.erase(name);
  return place.status();
}

uint64_t Coordinator::CurrentNumber(const std::string& run) const {
  const auto entry = runs_.find(run);
  return entry == runs_.end() ? 0 : entry->second.record().current.number();
}

absl::Status Coordinator::NoVersions(const std::string& run) const {
  std::vector<std::string> others;
  for (const auto& [name, state] : runs_) {
    if (state.record().current.number() > 0) others.push_back(Quoted(name));
  }
  return NotFound("run {} has no versions{}", Quoted(run),
                  others.empty() ? "" : "; these have: " + JoinSome(others));
}

const HeldVersion* Coordinator::FindHeld(const std::string& run,
                                         uint64_t version) const {
  const auto entry = runs_.find(run);
  return entry == runs_.end() ? nullptr
                              : entry->second.holdings().Find(version);
}

void Coordinator::MarkHeld(v1::Version& version) {
  const RunState& run = runs_.at(version.run());
  version.set_weights_held(run.holdings().Find(version.number()) != nullptr);
  version.set_on_disk(run.usage().IsOnDisk(version.number()));
  version.set_pinned(run.record().pins.contains(version.number()));
  if (!version.weights_held() &&
      version.number() == CurrentNumber(version.run())) {
    found_gone_[version.run()] = Clock::now();
  }
}

void Coordinator::NoteIfGone(const std::string& run) {
  v1::Version current = runs_.at(run).record().current;
  if (current.number() > 0) MarkHeld(current);
}

std::optional<Coordinator::LagBasis> Coordinator::BasisOfLag(
    const std::string& run, Clock::time_point since) {
  if (CurrentNumber(run) == 0) return std::nullopt;
  return LagBasis{runs_.at(run).record().current,
                  std::max(since, found_gone_[run])};
}

std::optional<v1::Lag> Coordinator::Lag(const std::optional<LagBasis>& basis,
                                        uint64_t from) {
  if (!basis) return std::nullopt;
  const v1::Version& current = basis->current;
  absl::StatusOr<v1::Lag> lag =
      MeasureLag(ledger_, current, from, basis->since);
  if (lag.ok()) return *std::move(lag);
  // The run may just have been deleted.
  if (CurrentVersion(current.run()) >= current.number())
    spdlog::warn("a lag cannot be shown: {}", MessageOf(lag.status()));
  return std::nullopt;
}

std::optional<v1::Lag> Coordinator::LagOf(const std::string& run, uint64_t from,
                                          Clock::time_point since) {
  std::optional<LagBasis> basis;
  {
    const MutexLock lock(mutex_);
    basis = BasisOfLag(run, since);
  }
  return Lag(basis, from);
}

uint64_t Coordinator::CurrentVersion(const std::string& run) {
  const MutexLock lock(mutex_);
  return CurrentNumber(run);
}

void Coordinator::NoteEviction(const std::string& member,
                               const v1::Eviction& eviction) {
  const MutexLock lock(mutex_);
  const auto run = runs_.find(eviction.run());
  if (run == runs_.end()) return;
  Holdings& holdings = run->second.holdings();
  const uint64_t current = holdings.retain().current();
  holdings.NoteEviction(member, eviction);
  if (holdings.retain().current() != current) run->second.restorer().Yield();
}

void Coordinator::TakeRestored(const std::string& member,
                               const v1::Restored& answer) {
  const MutexLock lock(mutex_);
  const auto run = runs_.find(answer.run());
  if (run == runs_.end()) return;
  run->second.restorer().Take(member, answer);
  mutex_.NotifyAll();
}

void Coordinator::Remind(const std::string& member) {
  const MutexLock lock(mutex_);
  for (auto& [name, run] : runs_) run.holdings().Remind(member);
}

bool Coordinator::AwaitCommit(const std::string& run, uint64_t after,
                              Clock::time_point deadline,
                              const Cancelled& cancelled) {
  const MutexLock lock(mutex_);
  return mutex_.Await(deadline, cancelled,
                      [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
                        if (runs_.contains(run)) runs_.at(run).usage().Touch();
                        return CurrentNumber(run) > after;
                      });
}

void Coordinator::Nudge() {
  const MutexLock lock(mutex_);
  mutex_.NotifyAll();
}

absl::StatusOr<RunRecord> Coordinator::GetRun(const std::string& run) {
  const MutexLock lock(mutex_);
  if (CurrentNumber(run) == 0) return NoVersions(run);
  RunRecord record = runs_.at(run).record();
  MarkHeld(record.current);
  return record;
}

absl::StatusOr<std::vector<v1::Version>> Coordinator::ListVersions(
    const std::string& run, std::optional<uint64_t> after, uint64_t limit) {
  const MutexLock lock(mutex_);
  const uint64_t current = CurrentNumber(run);
  if (current == 0) return NoVersions(run);
  const uint64_t before = after.value_or(current - std::min(current, limit));
  absl::StatusOr<std::vector<v1::Version>> read;
  if (!ReadUnlocked(run,
                    [&] { read = ledger_.ReadVersions(run, before, limit); }))
    return NoVersions(run);
  ASSIGN_OR_RETURN(std::vector<v1::Version> versions, std::move(read));
  const uint64_t newest = CurrentNumber(run);
  std::erase_if(versions, [&](auto& one) { return one.number() > newest; });
  for (v1::Version& version : versions) MarkHeld(version);
  return versions;
}

absl::StatusOr<std::vector<v1::RunStatus>> Coordinator::Describe(
    const std::string& run, const std::vector<v1::EngineStatus>& engines) {
  const MutexLock lock(mutex_);
  std::map<std::string, v1::RunStatus> all;
  std::vector<std::pair<v1::SubscriberStatus*, std::optional<LagBasis>>> lags;
  for (const auto& [name, state] : runs_) {
    v1::RunStatus status = state.Describe();
    if (status.has_current()) MarkHeld(*status.mutable_current());
    if (status.has_current() || state.HasPublishers()) {
      all[name] = std::move(status);
    }
  }
  for (auto& [name, subscriber, since, readers] : subscribers_.Snapshot()) {
    // The workers of an engine that was removed stay connected, but nobody
    // should wait for them.
    const std::string& engine = subscriber.name();
    if (!subscriber.report().request().empty() &&
        std::none_of(engines.begin(), engines.end(), [&](const auto& one) {
          return one.spec().name() == engine;
        })) {
      continue;
    }
    subscriber.clear_report();
    all[name].set_name(name);
    v1::SubscriberStatus& listed = *all[name].add_subscribers();
    listed = std::move(subscriber);
    if (!listed.left() && !listed.by_number())
      lags.emplace_back(&listed, BasisOfLag(name, since));
  }
  mutex_.Unlocked([&] {
    for (const auto& [subscriber, basis] : lags) {
      if (auto lag = Lag(basis, subscriber->lag_from()))
        *subscriber->mutable_lag() = *std::move(lag);
    }
  });
  for (const v1::EngineStatus& engine : engines) {
    v1::RunStatus& status = all[engine.spec().run()];
    status.set_name(engine.spec().run());
    *status.add_engines() = engine;
  }
  std::vector<v1::RunStatus> selected;
  for (auto& [name, status] : all) {
    if (run.empty() || name == run) selected.push_back(std::move(status));
  }
  if (selected.empty() && !run.empty()) return NoVersions(run);
  return selected;
}

}  // namespace unstick
