#include "bridge/engines/driver.h"

#include <absl/cleanup/cleanup.h>

#include <limits>
#include <set>
#include <utility>

#include "bridge/engines/adapter.h"
#include "bridge/engines/quantization.h"
#include "bridge/engines/reports.h"
#include "bridge/engines/spec.h"
#include "bridge/fault_point.h"
#include "bridge/stats/statistics.h"
#include "checkpoint/model_config.h"

namespace unstick {
namespace {

constexpr double kPollSeconds = 1;
constexpr double kRecheckSeconds = 30;

std::unique_ptr<EngineRoute> MakeRoute(v1::EngineRoute kind,
                                       const RouteContext& context) {
  if (kind == v1::ENGINE_ROUTE_PLUGIN) return MakePluginRoute(context);
  if (kind == v1::ENGINE_ROUTE_NCCL) return MakeNcclRoute(context);
  return MakeFolderRoute(context);
}

// The plug-in finds this out by itself, for any model.
absl::Status CheckExpertsWouldArrive(const Identity& engine,
                                     const Manifest& saved) {
  if (!engine.reloads_by_layer) return absl::OkStatus();
  for (const Tensor& tensor : saved.tensors()) {
    if (!tensor.name.ends_with(".experts.gate_up_proj") ||
        !saved.Find(tensor.name + "_bias"))
      continue;
    return Refused(
        "vLLM reloads layer by layer, and would keep gpt-oss's old experts: "
        "start it with VLLM_RELOAD_MODE=direct in its environment");
  }
  return absl::OkStatus();
}

}  // namespace

Driver::Driver(const EngineSetting& setting, Turns& turns, v1::EngineSpec spec,
               Url url)
    : setting_(setting),
      spec_(std::move(spec)),
      cancelled_([this] { return stopping_ && (!updating_ || cut_off_); }),
      http_(std::move(url), spec_.api_key(), spec_.timeout_seconds(),
            cancelled_),
      board_(spec_),
      turn_(turns, spec_.in_turn()) {}

v1::EngineStatus Driver::status() const {
  v1::EngineStatus status = board_.Read();
  AddLag(status);
  return status;
}

void Driver::AddLag(v1::EngineStatus& status) const {
  if (auto lag = setting_.coordinator.LagOf(spec_.run(), status.lag_from(),
                                            board_.since())) {
    *status.mutable_lag() = *std::move(lag);
  }
}

absl::Status Driver::Introduce() {
  RETURN_IF_ERROR(Connect());
  const absl::StatusOr<RunRecord> run =
      setting_.coordinator.GetRun(spec_.run());
  if (!run.ok()) return absl::OkStatus();
  // Whether it can leave parameters as they are, or has an adapter's base,
  // shows only in a dry run.
  const bool by_plugin = route_kind_ == v1::ENGINE_ROUTE_PLUGIN;
  if (!IsAdapter(run->definition->files) &&
      (spec_.skip().empty() || !by_plugin))
    return absl::OkStatus();
  RETURN_IF_ERROR(KeepShipmentUp(spec_, run->definition, shipment_));
  if (IsAdapter(*shipment_))
    RETURN_IF_ERROR(
        CheckAdapter(*shipment_, spec_, route_kind_, server_->identity()));
  const absl::StatusOr<EngineReading> reading = server_->Look();
  if (!by_plugin || !reading.ok() || reading->asleep) return absl::OkStatus();
  const absl::Status matched =
      MakePluginRoute(
          {setting_, spec_, http_, *server_, cancelled_, route_notes_})
          ->Prepare({run->current, shipment_, ""});
  return absl::IsFailedPrecondition(matched) ? matched : absl::OkStatus();
}

void Driver::Start() {
  board_.NoteEmpty(setting_.coordinator.CurrentVersion(spec_.run()));
  thread_ = std::thread([this] { Run(); });
}

void Driver::Stop(Clock::time_point deadline) {
  stopping_ = true;
  Poll(deadline, [this] { return !updating_; });
  cut_off_ = true;
  if (thread_.joinable()) thread_.join();
}

uint64_t Driver::AskToLook() {
  const uint64_t asked = ++asked_;
  setting_.coordinator.Nudge();
  return asked;
}

void Driver::Hurry(uint64_t version) {
  for (uint64_t known = awaited_; known < version;) {
    if (awaited_.compare_exchange_weak(known, version)) {
      setting_.coordinator.Nudge();
      return;
    }
  }
}

void Driver::Run() {
  while (!stopping_) {
    const uint64_t asked = asked_;
    const bool again = Step();
    Show();
    answered_ = std::max<uint64_t>(answered_, asked);
    if (!again) Rest();
  }
  route_ = nullptr;
}

void Driver::Rest() {
  Clock::time_point until = After(kPollSeconds);
  if (retry_at_ > Clock::now()) until = std::min(until, retry_at_);
  const auto called = [this] { return stopping_ || asked_ > answered_; };
  if (spaced_) {
    // No commit ends this wait, or each would cost the engine a check.
    setting_.coordinator.AwaitCommit(
        spec_.run(), std::numeric_limits<uint64_t>::max(),
        std::min(until, spaced_until_),
        [&] { return called() || awaited_ > belief_.held; });
  }
  setting_.coordinator.AwaitCommit(
      spec_.run(), spaced_ ? belief_.held : current_, until, called);
}

bool Driver::Step() {
  out_of_sight_ = Look();
  NoteIfAnswered(out_of_sight_);
  EndStrayPause();
  const Outlook outlook = LookAhead();
  spaced_ = IsSpaced(belief_, outlook);
  if (belief_.held == 0) board_.NoteEmpty(current_);
  Action action = NextAction(belief_, outlook);
  if (action == Action::kPause) {
    Halt();
    if (!out_of_sight_.ok()) return false;
    belief_.last.paused = true;
    action = NextAction(belief_, outlook);
  }
  if (action == Action::kUpdate) return TryUpdate();
  if (action == Action::kRest || action == Action::kResume) return false;
  Check(action == Action::kAudit ? Depth::kFull : Depth::kSpot);
  return belief_.unfit;
}

absl::Status Driver::Connect() {
  ASSIGN_OR_RETURN(std::unique_ptr<EngineServer> server,
                   DetectServer(http_, spec_));
  ASSIGN_OR_RETURN(route_kind_, ChooseRoute(spec_, *server));
  server_ = std::move(server);
  board_.Identify(server_->identity(), route_kind_);
  board_.NoteAnswer();
  return absl::OkStatus();
}

absl::Status Driver::Look() {
  const auto look = [&]() -> absl::Status {
    if (server_ == nullptr) RETURN_IF_ERROR(Connect());
    ASSIGN_OR_RETURN(const EngineReading reading, server_->Look());
    const bool was_away = belief_.away;
    const std::string loss = Revise(belief_, reading);
    if (reading.asleep) return absl::OkStatus();
    if (!loss.empty()) Fail(loss);
    if (loss.empty() && (!was_away || belief_.held > 0)) return {};
    // It may have come back as another release, or with other flags.
    route_ = nullptr;
    route_notes_.reset();
    server_ = nullptr;
    retry_at_ = {};
    return Connect();
  };
  absl::Status status = look();
  belief_.away = !status.ok();
  return status;
}

Outlook Driver::LookAhead() {
  const absl::StatusOr<RunRecord> run =
      setting_.coordinator.GetRun(spec_.run());
  const v1::Version current = run.ok() ? run->current : v1::Version();
  if (std::exchange(current_, current.number()) != current_) retry_at_ = {};
  const double every = spec_.verify_every_seconds();
  return {.available = current.weights_held() ? current_ : 0,
          .retry_due = Clock::now() >= retry_at_,
          .audit_due = every > 0 && SecondsSince(audited_) >= every,
          .share_served = Clock::now() >= spaced_until_,
          .awaited = awaited_};
}

bool Driver::TryUpdate() {
  Show();
  if (!turn_.Take(spec_.timeout_seconds(), After(kPollSeconds), cancelled_)) {
    return true;
  }
  updating_ = true;
  const absl::Cleanup finish = [this] {
    Show();
    turn_.Finish();
    updating_ = false;
  };
  if (stopping_) return false;
  const absl::Status outcome = Deliver();
  if (outcome.ok()) return false;
  NoteIfAnswered(outcome);
  // A route that has loaded the version that still serves must go on checking.
  if (belief_.held == 0) route_ = nullptr;
  Fail(fmt::format("version {} {}: {}", current_,
                   belief_.unfit ? "failed to load" : "was not loaded",
                   MessageOf(outcome)),
       IsWrongWeights(outcome));
  retry_at_ = After(SecondsBeforeRetry(++failures_));
  if (!belief_.stray_pause) return false;
  // Within the update, since a driver that is stopped takes no further step.
  out_of_sight_ = Look();
  EndStrayPause();
  return belief_.unfit;
}

absl::StatusOr<LeasedUpdate> Driver::Prepare(uint64_t version) {
  const Cancelled stopping = [this] { return stopping_.load(); };
  // Behind a slow link, the version that is on its way is better than a later
  // one.
  const uint64_t current = setting_.coordinator.CurrentVersion(spec_.run());
  const uint64_t at_least =
      belief_.held == 0
          ? current
          : std::min(current, std::max<uint64_t>(belief_.held + 1, awaited_));
  ASSIGN_OR_RETURN(LeasedUpdate leased,
                   LeaseUpdate(setting_.coordinator, spec_,
                               {.version = version, .at_least = at_least},
                               shipment_, stopping));
  current_ = leased.update.version.number();
  RETURN_IF_ERROR(
      IsAdapter(*shipment_)
          ? CheckAdapter(*shipment_, spec_, route_kind_, server_->identity())
          : CheckNoAdapterLeft(http_, spec_, server_->identity()));
  if (route_kind_ != v1::ENGINE_ROUTE_PLUGIN)
    RETURN_IF_ERROR(CheckExpertsWouldArrive(server_->identity(),
                                            shipment_->model.manifest()));
  RETURN_IF_ERROR(
      CheckQuantization(*shipment_, spec_, route_kind_, server_->identity()));
  RETURN_IF_ERROR(route_->Prepare(leased.update));
  board_.NoteQuantizing(OwnQuantization(*shipment_, server_->identity()));
  if (route_->PrepareTakesACopy()) {
    leased.lease = nullptr;
  } else {
    RETURN_IF_ERROR(
        AwaitArrival(setting_.coordinator, spec_, leased, stopping));
  }
  return leased;
}

absl::Status Driver::TakeNewest(LeasedUpdate& leased) {
  if (route_->PrepareTakesACopy()) return absl::OkStatus();
  Coordinator& coordinator = setting_.coordinator;
  const uint64_t prepared = leased.update.version.number();
  const std::set<uint64_t> at_hand = coordinator.VersionsAtHand(
      spec_.run(),
      coordinator.subscribers().ReadersOf(spec_.run(), spec_.name()));
  const bool is_lost = leased.lease == nullptr || !at_hand.contains(prepared);
  if (!is_lost && (*at_hand.rbegin() == prepared || !route_->PreparesQuickly()))
    return absl::OkStatus();
  absl::StatusOr<LeasedUpdate> newest =
      Prepare(is_lost ? 0 : *at_hand.rbegin());
  // Yet another has just replaced it, and the one that is leased will do.
  if (!is_lost && absl::IsNotFound(newest.status())) return absl::OkStatus();
  ASSIGN_OR_RETURN(leased, std::move(newest));
  return absl::OkStatus();
}

template <typename Write>
auto Driver::WhilePaused(const Write& write) {
  http_.RequirePause(server_->pause_test());
  auto outcome = write();
  http_.RequirePause(nullptr);
  return outcome;
}

absl::Status Driver::Deliver() {
  if (route_ == nullptr) {
    route_ = MakeRoute(route_kind_, {setting_, spec_, http_, *server_,
                                     cancelled_, route_notes_});
  }
  // While retries go on, the reason for them stays in view.
  board_.Show(v1::ENGINE_STATE_UPDATING, belief_.held, failure_);
  ASSIGN_OR_RETURN(LeasedUpdate leased, Prepare(0));
  // A drain may take long. Where no copy has to arrive, a newer version will do
  // as well, and this one need not hold a trainer's buffer meanwhile.
  if (route_->PreparesQuickly() && setting_.coordinator.subscribers()
                                       .ReadersOf(spec_.run(), spec_.name())
                                       .subscriptions.empty()) {
    leased.lease = nullptr;
  }

  const Clock::time_point paused = Clock::now();
  board_.Show(v1::ENGINE_STATE_UPDATING, 0, failure_);
  RETURN_IF_ERROR(Pause());
  const Belief before = std::exchange(belief_, {.unfit = true, .loaded = true});
  FaultPoint("engine.paused");
  if (absl::Status taken = TakeNewest(leased); !taken.ok()) {
    // Nothing has been written, so it may go on as it was. One that was paused
    // may have been left half loaded by an earlier coordinator.
    if (!before.unfit && (before.last.paused || server_->Resume().ok()))
      belief_ = before;
    return taken;
  }
  const Update& update = leased.update;
  const Clock::time_point start = Clock::now();
  const absl::StatusOr<Proof> proof =
      WhilePaused([&] { return route_->Load(update); });
  RETURN_IF_ERROR(Verdict(proof.status()));
  FaultPoint("engine.loaded");
  v1::Stages stages;
  stages.set_load(SecondsSince(start));
  leased.lease = nullptr;
  const uint64_t asked = asked_;
  RETURN_IF_ERROR(server_->DropCaches());
  const std::string label = std::to_string(update.version.number());
  RETURN_IF_ERROR(WhilePaused([&] { return server_->Label(label); }));
  RETURN_IF_ERROR(server_->Resume());

  belief_ = {.held = update.version.number()};
  unchecked_ = absl::OkStatus();
  failure_.clear();
  failures_ = 0;
  audited_ = Clock::now();
  board_.NoteAnswer();
  stages.set_paused(SecondsSince(paused));
  Space(stages.paused());
  setting_.coordinator.statistics().NoteStages(spec_.run(), belief_.held,
                                               stages);
  board_.NoteLoad(belief_.held, *proof, stages.paused());
  // A new process, with its own weights, would also have agreed to resume.
  out_of_sight_ = Look();
  Show();
  answered_ = asked;
  return absl::OkStatus();
}

absl::Status Driver::Pause() {
  const Clock::time_point start = Clock::now();
  if (start < spaced_until_) Space(0);  // It has been cut short.
  absl::Status outcome = server_->Pause(spec_.in_flight());
  if (!outcome.ok()) {
    belief_ = AfterFailedPause(belief_, absl::IsUnavailable(outcome));
    Space(SecondsSince(start));  // New requests were held all the same.
    awaited_ = 0;                // Whoever still waits will say so again.
  }
  return outcome;
}

// It follows a look, which tells whether the engine has restarted or slept.
void Driver::EndStrayPause() {
  if (NextAction(belief_, {}) != Action::kResume) return;
  out_of_sight_ = server_->Resume();
  if (out_of_sight_.ok()) belief_.last.paused = false;
}

void Driver::Space(double paused_seconds) {
  const double seconds = SecondsToServe(paused_seconds, spec_.serve_share());
  spaced_until_ = After(seconds);
  spaced_ = IsSpaced(belief_, {.share_served = seconds == 0});
  board_.NoteSpacing(seconds);
}

void Driver::Check(Depth depth) {
  // A worker that waits in vain for its sidecar computes nothing meanwhile.
  if (!unchecked_.ok() && Clock::now() < recheck_at_ && asked_ == answered_) {
    out_of_sight_ = unchecked_;
    return;
  }
  const absl::Status outcome = Verdict(route_->Check(depth));
  if (!absl::IsDataLoss(outcome)) {
    unchecked_ = WithContext("its weights cannot be checked", outcome);
    out_of_sight_ = unchecked_;
    recheck_at_ = After(kRecheckSeconds);
    if (depth == Depth::kFull) audited_ = Clock::now();
    return;
  }
  Fail(fmt::format("it has lost version {}: {}", belief_.held,
                   MessageOf(outcome)),
       IsWrongWeights(outcome));
  belief_.held = 0;
  belief_.unfit = true;
  Halt();
}

// Through the plug-in, kDataLoss may be any failure of a rank, and that route
// says itself when it is wrong weights.
absl::Status Driver::Verdict(const absl::Status& outcome) const {
  return route_kind_ == v1::ENGINE_ROUTE_PLUGIN ? outcome
                                                : AsWrongWeights(outcome);
}

void Driver::NoteIfAnswered(const absl::Status& outcome) {
  if (outcome.ok() || absl::IsFailedPrecondition(outcome) ||
      absl::IsDataLoss(outcome)) {
    board_.NoteAnswer();
  }
}

// What is running has computed with wrong weights, so it must not finish.
void Driver::Halt() {
  Show();
  out_of_sight_ = server_->Pause(v1::IN_FLIGHT_ABORT);
}

void Driver::Fail(const std::string& why, bool wrong_weights) {
  failure_ = why;
  board_.NoteFault(why, wrong_weights);
}

void Driver::Show() {
  if (cancelled_() && !updating_) return;  // Its errors are our own doing.
  turn_.Note(!belief_.away && !belief_.unfit && !belief_.last.asleep,
             belief_.held);
  if (!out_of_sight_.ok()) {
    board_.NoteFault(MessageOf(out_of_sight_));
    board_.Show(absl::IsFailedPrecondition(out_of_sight_)
                    ? v1::ENGINE_STATE_FAILED
                    : v1::ENGINE_STATE_UNREACHABLE,
                0, MessageOf(out_of_sight_));
  } else if (belief_.last.asleep) {
    board_.Show(v1::ENGINE_STATE_ASLEEP, 0, "");
  } else if (!failure_.empty()) {
    board_.Show(v1::ENGINE_STATE_FAILED, belief_.held, failure_);
  } else {
    board_.Show(
        belief_.held > 0 ? v1::ENGINE_STATE_SERVING : v1::ENGINE_STATE_WAITING,
        belief_.held, "");
  }
}

}  // namespace unstick
