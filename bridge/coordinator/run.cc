#include "bridge/coordinator/run.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "bridge/fault_point.h"
#include "bridge/stats/statistics.h"
#include "model/verdict.h"
#include "proto/convert.h"
#include "proto/sync_words.h"

namespace unstick {
namespace {

using State = RankConnection::State;

// All of a version's record but its run, its number and its times.
v1::Version RecordOfDraft(const Launch& launch, const Accepted& accepted) {
  const Draft& draft = *launch.draft();
  v1::Version version =
      RecordOf(*draft.placed->plan->definition, draft.step, accepted);
  version.set_epoch(launch.epoch());
  version.set_world_size(launch.world_size());
  version.mutable_counts()->set_changed(accepted.total.changed);
  for (const auto& [rank, connection] : launch.connections()) {
    if (!connection->report.compared) version.mutable_counts()->clear_changed();
    version.set_round_seconds(
        std::max(version.round_seconds(), connection->report.round_seconds));
  }
  return version;
}

// Takes the samples out of the ranks' reports.
ObservedVersion EngineReadingOf(const Launch& launch,
                                const v1::Version& version, Accepted accepted,
                                bool first_commit) {
  ObservedVersion observed;
  observed.version = version;
  observed.plan = launch.draft()->placed->plan;
  observed.tallies = std::move(accepted.tensor_tallies);
  for (const auto& [rank, connection] : launch.connections()) {
    observed.afresh |= first_commit && connection->settings.afresh;
    observed.ranks.push_back(
        {connection->arrival.layout, std::move(connection->report.sample)});
  }
  return observed;
}

bool HasBegun(const Launch* launch, uint32_t rank) {
  if (launch == nullptr) return false;
  const auto connection = launch->connections().find(rank);
  return connection != launch->connections().end() &&
         connection->second->arrival.layout != nullptr;
}

// A rank that never got the answer to its Join joins again, finds its place
// taken, and so starts a newer launch. The others must follow it there. This
// says whether `rank`, of an epoch that has never committed, is one of those.
bool IsLeftBehind(const std::map<uint64_t, std::shared_ptr<Launch>>& launches,
                  uint64_t epoch, const std::string& name, uint32_t world_size,
                  uint32_t rank) {
  const auto found = launches.find(epoch);
  const Launch* own = found == launches.end() ? nullptr : found->second.get();
  return std::any_of(
      launches.upper_bound(epoch), launches.end(), [&](const auto& entry) {
        const Launch& newer = *entry.second;
        const auto place = newer.connections().find(rank);
        // It may have gone there before, and lost that answer in turn.
        const bool vacant =
            place == newer.connections().end() ||
            (place->second->state == State::kGone && !HasBegun(&newer, rank));
        return newer.name() == name && newer.world_size() == world_size &&
               vacant &&
               std::ranges::any_of(
                   newer.connections(), [&](const auto& connection) {
                     return connection.first != rank &&
                            connection.second->state != State::kGone &&
                            !HasBegun(own, connection.first);
                   });
      });
}

}  // namespace

RunState::RunState(RunRecord record, Ledger& ledger, Cluster& cluster,
                   Statistics& statistics, Unlocked unlocked)
    : record_(std::move(record)),
      ledger_(ledger),
      statistics_(statistics),
      unlocked_(std::move(unlocked)),
      holdings_(record_.name, record_.incarnation, cluster),
      restorer_(record_, holdings_),
      usage_(record_, holdings_, restorer_) {
  v1::Version pinned;
  pinned.set_run(record_.name);
  for (const auto& [number, definition] : record_.pins) {
    pinned.set_number(number);
    holdings_.Pin(pinned, /*draft=*/0);
  }
}

absl::Status RunState::Write(const Work& work) {
  state_.Apply(RunRules::kWrite);
  absl::Status outcome = unlocked_(work);
  state_.Apply(RunRules::kWritten);
  return outcome;
}

uint64_t RunState::NewestEpoch() const {
  return record_.launches.empty() ? record_.incarnation
                                  : record_.launches.rbegin()->first;
}

v1::RunStatus RunState::Describe() const {
  v1::RunStatus status;
  status.set_name(record_.name);
  if (record_.current.number() > 0) *status.mutable_current() = record_.current;
  status.set_epoch(record_.epoch);
  for (const auto& [epoch, launch] : launches_) {
    *status.add_launches() = launch->Describe();
  }
  if (takeover_.version() > 0) {
    *status.mutable_takeover() = takeover_;
    status.mutable_takeover()->set_first_job_connected(!displaced_.expired());
  }
  status.set_last_refusal(last_refusal_);
  status.set_refusals(refusals_);
  status.set_disagreement(disagreement_);
  status.set_gave_way(holdings_.gave_way());
  return status;
}

absl::Status RunState::ShutOutError() const {
  return ShutOut(
      "this publisher is shut out: a newer launch has taken over run {} "
      "(epoch {})",
      Quoted(record_.name), record_.epoch);
}

absl::StatusOr<std::shared_ptr<Launch>> RunState::ReturnTo(
    const Joiner& joiner) {
  const uint64_t epoch = joiner.resumed_epoch;
  if (epoch < record_.epoch) return ShutOutError();
  if (epoch > record_.epoch && IsLeftBehind(launches_, epoch, joiner.launch,
                                            joiner.world_size, joiner.rank)) {
    return Enrol(joiner);
  }
  if (!launches_.contains(epoch)) {
    // If its ranks never all met, the missing ones could not find it again.
    const auto known = record_.launches.find(epoch);
    if (known == record_.launches.end() || !known->second) return Enrol(joiner);
    launches_[epoch] = std::make_shared<Launch>(
        epoch, joiner.launch, joiner.world_size, /*resumed=*/true);
  }
  if (launches_[epoch]->world_size() != joiner.world_size) {
    return Invalid("epoch {} has {}, not {}", epoch,
                   Counted(launches_[epoch]->world_size(), "rank"),
                   joiner.world_size);
  }
  return launches_[epoch];
}

absl::StatusOr<std::shared_ptr<Launch>> RunState::Enrol(const Joiner& joiner) {
  std::shared_ptr<Launch> launch;
  for (const auto& [epoch, other] : launches_) {
    if (other->name() == joiner.launch &&
        other->world_size() == joiner.world_size) {
      launch = other;
    }
  }
  if (launch == nullptr || !launch->HasRoomFor(joiner.rank)) {
    launch = std::make_shared<Launch>(NewestEpoch() + 1, joiner.launch,
                                      joiner.world_size, /*resumed=*/false);
  }
  const bool complete = launch->connections().size() + 1 == joiner.world_size;
  if (complete || launch->connections().empty()) {
    RETURN_IF_ERROR(Write([&] {
      return ledger_.WriteLaunch(record_, launch->epoch(), complete);
    }));
    record_.launches[launch->epoch()] = complete;
  }
  return launches_[launch->epoch()] = launch;
}

absl::StatusOr<Place> RunState::Join(Joiner joiner) {
  ASSIGN_OR_RETURN(std::shared_ptr<Launch> launch,
                   joiner.resumed_epoch > 0 ? ReturnTo(joiner) : Enrol(joiner));
  auto connection = std::make_shared<RankConnection>();
  connection->rank = joiner.rank;
  connection->settings = std::move(joiner.settings);
  connection->sidecar = std::move(joiner.sidecar);
  // A rank may be back before we have noticed that its connection broke.
  const auto earlier = launch->connections().find(joiner.rank);
  if (earlier != launch->connections().end() &&
      earlier->second->state != State::kGone) {
    const absl::Status reason = Refused("rank {} connected again", joiner.rank);
    RefuseDraft(*launch, reason);
    earlier->second->state.Apply(RankRules::kLeave);
    earlier->second->draft = reason;
  }
  if (earlier != launch->connections().end()) {
    connection->arrival = earlier->second->arrival;  // It has still begun.
  }
  launch->Add(connection);
  ++ranks_;
  usage_.Touch();
  OpenNextDraft();
  return Place{std::move(launch), std::move(connection)};
}

void RunState::Leave(const Place& place) {
  --ranks_;
  usage_.Touch();
  if (place.connection->state == State::kSending ||
      place.connection->state == State::kReported) {
    const RankConnection& connection = *place.connection;
    RefuseDraft(
        *place.launch,
        holdings_.cluster().IsMember(connection.sidecar.id())
            ? Refused("rank {} disconnected midway", connection.rank)
            : Refused("sidecar {} of rank {} was lost midway",
                      Quoted(connection.sidecar.name()), connection.rank));
  }
  // A newer connection of the rank may have ended this one.
  if (place.connection->state != State::kGone)
    place.connection->state.Apply(RankRules::kLeave);
  // Its last verdict may not have reached its sidecar.
  holdings_.Remind(place.connection->sidecar.id());
  std::erase_if(launches_, [&](const auto& entry) {
    return entry.second == place.launch && !place.launch->HasConnectedRanks();
  });
  OpenNextDraft();
}

void RunState::Arrive(const Place& place, Arrival arrival) {
  Launch& launch = *place.launch;
  RankConnection& connection = *place.connection;
  if (launch.epoch() < record_.epoch ||
      !connection.state.Accept(RankRules::kArrive)) {
    connection.draft = ShutOutError();
    return;
  }
  connection.arrival = std::move(arrival);
  if (launch.AllAre(State::kArrived)) launch.TurnAwayLatecomers();
  OpenNextDraft();
}

// A run has one draft at a time. Older launches wait for a newer one's.
void RunState::OpenNextDraft() {
  for (auto entry = launches_.rbegin(); entry != launches_.rend(); ++entry) {
    Launch& launch = *entry->second;
    if (launch.AllAre(State::kArrived)) {
      const uint64_t step = launch.connections().begin()->second->arrival.step;
      const absl::Status opened = OpenDraft(launch, step);
      if (!opened.ok()) launch.RefuseArrivals(NoteRefusal(step, opened));
    }
    if (launch.draft() != nullptr) return;
  }
}

absl::Status RunState::OpenDraft(Launch& launch, uint64_t step) {
  ASSIGN_OR_RETURN(std::shared_ptr<const Placed> placed,
                   launch.PlanStep(record_.definition));
  // An older launch may be stalled for good. If it is not, its clients retry.
  bool takes_over = false;
  for (const auto& [epoch, older] : launches_) {
    takes_over |= epoch < launch.epoch() && older->HasAllConnected();
    RefuseDraft(*older, Unavailable("a newer launch has begun to publish"));
  }

  state_.Apply(RunRules::kOpen);
  restorer_.Yield();
  draft_opened_ = Clock::now();
  launch.Open({holdings_.OpenDraft(placed), step, placed, takes_over});
  return absl::OkStatus();
}

void RunState::ShutOutOlderLaunches() {
  while (launches_.begin()->first < record_.epoch) {
    if (launches_.begin()->second->HasAllConnected()) {
      displaced_ = launches_.begin()->second;
      takeover_.set_version(record_.current.number());
      *takeover_.mutable_time() = TimestampNow();
    }
    launches_.begin()->second->RefuseArrivals(ShutOutError());
    launches_.erase(launches_.begin());
  }
  record_.launches.erase(record_.launches.begin(),
                         record_.launches.lower_bound(record_.epoch));
}

void RunState::TakeReport(const Place& place, Report report) {
  Launch& launch = *place.launch;
  RankConnection& connection = *place.connection;
  // The draft may have been refused meanwhile.
  if (!connection.state.Accept(RankRules::kReport)) return;
  connection.report = std::move(report);
  if (!connection.report.error.ok()) {
    RefuseDraft(launch, WithContext(fmt::format("rank {}", connection.rank),
                                    connection.report.error));
  } else if (launch.AllAre(State::kReported)) {
    absl::StatusOr<v1::Version> version = Commit(launch);
    if (version.ok()) {
      // Once for all ranks, since it asks after every holder.
      version->set_weights_held(holdings_.Find(version->number()) != nullptr);
      last_refusal_.clear();
      refusals_ = 0;
      disagreement_.clear();
      state_.Apply(RunRules::kCommit);
      launch.Close(version);
      ShutOutOlderLaunches();
    } else {
      RefuseDraft(launch, version.status());
      if (IsDisagreement(version.status())) disagreement_ = last_refusal_;
    }
  }
  OpenNextDraft();
}

absl::StatusOr<v1::Version> RunState::Commit(const Launch& launch) {
  const ShardPlan& plan = *launch.draft()->placed->plan;
  std::vector<std::vector<Tally>> tallies;
  for (const auto& [rank, connection] : launch.connections()) {
    tallies.push_back(std::move(connection->report.tallies));
  }
  ASSIGN_OR_RETURN(Accepted accepted, Judge(plan, tallies));
  v1::Version version = RecordOfDraft(launch, accepted);

  const bool same_definition = record_.definition == plan.definition ||
                               (record_.definition != nullptr &&
                                *record_.definition == *plan.definition);
  const bool repeated = same_definition &&
                        version.step() == record_.current.step() &&
                        version.digest() == record_.current.digest();
  version.set_run(record_.name);
  version.set_number(record_.current.number() + 1);
  version.set_ingest_seconds(SecondsSince(draft_opened_));
  *version.mutable_commit_time() = TimestampNow();
  const bool first_commit = record_.epoch != launch.epoch();
  v1::Stages stages;
  RETURN_IF_ERROR(Write([&]() -> absl::Status {
    FaultPoint("coordinator.before_ledger");
    const Clock::time_point start = Clock::now();
    RETURN_IF_ERROR(ledger_.WriteCommit(
        record_.name, launch.epoch(), repeated ? nullptr : &version,
        same_definition ? nullptr : plan.definition.get()));
    stages.set_commit(SecondsSince(start));
    FaultPoint("coordinator.after_ledger");
    return absl::OkStatus();
  }));
  if (!repeated) {
    statistics_.NoteStages(record_.name, version.number(), stages);
    Advance(std::move(version));
  }
  record_.epoch = launch.epoch();
  record_.definition = plan.definition;
  holdings_.InstallDraft(record_.current, ToBytes(accepted.tensor_digests));
  statistics_.NoteCommit(EngineReadingOf(launch, record_.current,
                                         std::move(accepted), first_commit));
  spdlog::info("run {}: step {} is version {}{}", Quoted(record_.name),
               record_.current.step(), record_.current.number(),
               repeated ? " again" : "");
  return record_.current;
}

void RunState::Advance(v1::Version version) {
  record_.current = std::move(version);
  record_.current.set_ledger_id(ledger_.id());  // It is not stored.
  const uint64_t first = ledger_.FirstKept(record_.current.number());
  if (first > 1) statistics_.ForgetBefore(record_.name, first);
}

absl::Status RunState::RecordPin(const v1::Version& version,
                                 std::shared_ptr<const Definition> definition) {
  RETURN_IF_ERROR(Write([&] {
    return ledger_.WritePin(version, *definition == *record_.definition
                                         ? nullptr
                                         : definition.get());
  }));
  record_.pins[version.number()] = std::move(definition);
  return absl::OkStatus();
}

absl::Status RunState::ErasePin(uint64_t version) {
  RETURN_IF_ERROR(
      Write([&] { return ledger_.ErasePin(record_.name, version); }));
  record_.pins.erase(version);
  holdings_.Unpin(version);
  return absl::OkStatus();
}

absl::Status RunState::RollBack(uint64_t number) {
  const HeldVersion* held = holdings_.Find(number);
  if (held == nullptr) {
    return NotFound("the weights of version {} of run {} have just gone",
                    number, Quoted(record_.name));
  }
  const Definition& then = *held->placed->plan->definition;
  const Definition& now = *record_.definition;
  if (then.rounding != now.rounding || then.keep != now.keep ||
      then.manifest != now.manifest) {
    return Refused(
        "run {} has other tensors or another rounding than at version {}: pull "
        "that, and push it to another run",
        Quoted(record_.name), number);
  }
  // They say what an adapter's bits mean.
  for (const char* file : {"adapter_config.json", "unstick_base.json"}) {
    if (!then.files.contains(file) && !now.files.contains(file)) continue;
    if (then.files.contains(file) && now.files.contains(file) &&
        then.files.at(file) == now.files.at(file)) {
      continue;
    }
    return Refused(
        "run {} has another {} than at version {}: pull that, and push it to "
        "another run",
        Quoted(record_.name), file, number);
  }
  v1::Version version = *held->RecordOf(number);
  if (version.digest() == record_.current.digest() &&
      holdings_.Find(record_.current.number()) != nullptr) {
    return absl::OkStatus();
  }
  version.set_number(record_.current.number() + 1);
  version.set_rollback_of(number);
  version.set_epoch(record_.epoch);
  *version.mutable_commit_time() = TimestampNow();
  version.mutable_counts()->clear_changed();
  version.clear_ingest_seconds();
  version.clear_round_seconds();
  version.clear_weights_held();
  version.clear_ledger_id();
  const uint64_t draft = held->draft;
  const uint64_t lease = holdings_.Lease(draft, Clock::time_point::max());
  absl::Status written = Write([&] {
    return ledger_.WriteCommit(record_.name, record_.epoch, &version, nullptr);
  });
  if (written.ok()) {
    Advance(std::move(version));
    holdings_.InstallRollback(draft, record_.current, record_.definition);
    restorer_.Yield();
    spdlog::info("run {}: version {} is a rollback to version {}",
                 Quoted(record_.name), record_.current.number(), number);
  }
  holdings_.EndLeases(lease);
  return written;
}

void RunState::TimeOut(const Place& place, double seconds) {
  Launch& launch = *place.launch;
  const absl::Status reason =
      launch.AllAre(State::kArrived)
          ? TimedOut("waited {} s for a newer launch to finish its step",
                     seconds)
          : TimedOut("waited {} s for {} of {}", seconds,
                     launch.DescribeAwaited(),
                     Counted(launch.world_size(), "rank"));
  if (launch.draft() != nullptr) {
    RefuseDraft(launch, reason);
  } else if (launch.epoch() > record_.epoch &&
             IsLeftBehind(launches_, launch.epoch(), launch.name(),
                          launch.world_size(), place.connection->rank)) {
    launch.GiveUpOnArrivals(
        NoteRefusal(place.connection->arrival.step,
                    Unavailable("{}, and will follow them to a newer launch",
                                MessageOf(reason))));
  } else {
    launch.GiveUpOnArrivals(
        NoteRefusal(place.connection->arrival.step, reason));
  }
  OpenNextDraft();
}

void RunState::RefuseDraft(Launch& launch, const absl::Status& reason) {
  if (launch.draft() == nullptr) return;
  state_.Apply(RunRules::kRefuse);
  holdings_.DiscardDraft();
  launch.Close(NoteRefusal(launch.draft()->step, reason));
}

absl::Status RunState::NoteRefusal(uint64_t step, const absl::Status& reason) {
  absl::Status refusal =
      WithContext(fmt::format("step {} was refused", step), reason);
  last_refusal_ = Printable(MessageOf(refusal));
  ++refusals_;
  spdlog::warn("run {}: {}", Quoted(record_.name), last_refusal_);
  return refusal;
}

}  // namespace unstick
