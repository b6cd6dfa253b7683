#include "bridge/engines/fleet.h"

#include <spdlog/spdlog.h>

#include <future>
#include <utility>

#include "base/text.h"
#include "bridge/engines/api_keys.h"
#include "bridge/engines/spec.h"
#include "bridge/stats/statistics.h"
#include "proto/engine_words.h"

namespace unstick {
namespace {

// For an update that is under way. One that is cut off leaves a paused engine.
constexpr double kRemovalGrace = 20;
constexpr double kShutdownGrace = 3;

// Empty if the engine does not keep a caller waiting.
std::string Shortfall(const v1::EngineStatus& engine, uint64_t version) {
  if (engine.state() == v1::ENGINE_STATE_ASLEEP ||
      engine.serving() >= version) {
    return "";
  }
  std::string text = StateName(engine.state());
  if (engine.serving() > 0) text += fmt::format(", at {}", engine.serving());
  return engine.error().empty() ? text : text + ": " + engine.error();
}

// The part of a wait that is the engines' doing: from when the version exists.
class WaitRecord {
 public:
  WaitRecord(Coordinator& coordinator, std::string run, uint64_t version)
      : coordinator_(coordinator), run_(std::move(run)), version_(version) {}

  bool HasBegun() {
    if (current_ < version_) {
      current_ = coordinator_.CurrentVersion(run_);
      start_ = Clock::now();
    }
    return current_ >= version_;
  }

  void NoteBehind(std::vector<std::string> engines) {
    if (!engines.empty()) last_behind_ = std::move(engines);
  }

  void Store() const {
    if (last_behind_.empty()) return;
    v1::Stages stages;
    stages.set_waited(SecondsSince(start_));
    stages.set_waited_for(JoinSome(last_behind_));
    coordinator_.statistics().NoteStages(run_, current_, stages);
  }

 private:
  Coordinator& coordinator_;
  const std::string run_;
  const uint64_t version_;
  uint64_t current_ = 0;  // When it began.
  Clock::time_point start_;
  std::vector<std::string> last_behind_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Driver>> Fleet::MakeDriver(
    const v1::EngineSpec& given) {
  ASSIGN_OR_RETURN(v1::EngineSpec spec, CompleteSpec(given));
  spec.clear_api_key_file();  // It is not listed.
  ASSIGN_OR_RETURN(Url url, ParseUrl(spec.url()));
  return std::make_shared<Driver>(setting_, turns_, std::move(spec),
                                  std::move(url));
}

absl::Status Fleet::Start(std::string address, std::string nccl,
                          const std::vector<v1::EngineSpec>& configured) {
  const MutexLock turn(changing_);
  setting_.address = std::move(address);
  setting_.nccl = std::move(nccl);
  ASSIGN_OR_RETURN(std::vector<v1::EngineSpec> specs,
                   setting_.coordinator.ledger().ReadEngines());
  for (v1::EngineSpec& spec : specs) {
    const absl::Status read = ReadApiKey(spec);
    if (read.ok()) continue;
    spdlog::error("engine {} has no API key until it is added again: {}",
                  Quoted(spec.name()), Printable(MessageOf(read)));
  }
  specs.insert(specs.begin(), configured.begin(), configured.end());
  for (size_t i = 0; i < specs.size(); ++i) {
    ASSIGN_OR_RETURN(const auto driver, MakeDriver(specs[i]));
    const std::string& name = driver->spec().name();
    absl::Status free = CheckFree(driver->spec());
    if (Named(name) != nullptr) {
      free = Invalid("two engines have the name {}", Quoted(name));
    }
    if (free.ok()) {
      const MutexLock lock(mutex_);
      drivers_[name] = driver;
      continue;
    }
    if (i < configured.size()) return WithContext("in the config file", free);
    spdlog::warn("the config file overrides the engine {} that was added",
                 Quoted(name));
  }
  for (const auto& driver : DriversOf("")) driver->Start();
  running_ = true;
  return absl::OkStatus();
}

void Fleet::Stop() {
  const MutexLock turn(changing_);
  running_ = false;
  const Clock::time_point deadline = After(kShutdownGrace);
  for (const auto& driver : DriversOf("")) driver->AskToStop();
  for (const auto& driver : DriversOf("")) driver->Stop(deadline);
}

std::shared_ptr<Driver> Fleet::Named(const std::string& name) const {
  const MutexLock lock(mutex_);
  return drivers_.contains(name) ? drivers_.at(name) : nullptr;
}

absl::Status Fleet::CheckFree(const v1::EngineSpec& spec) const {
  const MutexLock lock(mutex_);
  for (const auto& [name, driver] : drivers_) {
    const v1::EngineSpec& other = driver->spec();
    if ((name == spec.name()) != (other.url() == spec.url()) ||
        (name == spec.name() && other.run() != spec.run())) {
      return Refused("{} is already the engine {} of run {}: remove that first",
                     other.url(), Quoted(name), Quoted(other.run()));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::EngineStatus> Fleet::Add(const v1::EngineSpec& given,
                                            const Cancelled& cancelled) {
  ASSIGN_OR_RETURN(const auto driver, MakeDriver(given));
  const v1::EngineSpec& spec = driver->spec();
  // A dry run would disturb the workers of an engine that another drives.
  RETURN_IF_ERROR(CheckFree(spec));
  std::future<absl::Status> pending =
      std::async(std::launch::async, [&] { return driver->Introduce(); });
  while (pending.wait_for(Seconds(0.05)) != std::future_status::ready) {
    if (cancelled()) driver->AskToStop();
  }
  // With another code, clients would think that it is their sidecar's fault.
  if (const absl::Status found = pending.get(); !found.ok()) {
    return Refused("cannot drive {}: {}", spec.url(), MessageOf(found));
  }

  const MutexLock turn(changing_);
  if (!running_ || cancelled()) {
    return Refused("the coordinator is starting or stopping");
  }
  RETURN_IF_ERROR(CheckFree(spec));
  v1::EngineSpec stored = spec;
  stored.set_api_key_file(given.api_key_file());
  RETURN_IF_ERROR(
      StoreEngine(setting_.coordinator.ledger(), std::move(stored)));
  const std::shared_ptr<Driver> old = Named(spec.name());
  if (old != nullptr) {
    if (old->spec().SerializeAsString() == spec.SerializeAsString()) {
      return old->status();
    }
    old->Stop(After(kRemovalGrace));
  }
  {
    const MutexLock lock(mutex_);
    drivers_[spec.name()] = driver;
    driver->Start();
  }
  return driver->status();
}

absl::StatusOr<v1::EngineStatus> Fleet::Remove(const std::string& name_or_url) {
  const MutexLock turn(changing_);
  const absl::StatusOr<Url> url = ParseUrl(name_or_url);
  std::shared_ptr<Driver> driver = Named(name_or_url);
  std::vector<std::string> names;
  for (const auto& one : DriversOf("")) {
    names.push_back(Quoted(one->spec().name()));
    if (driver == nullptr && url.ok() && one->spec().url() == url->ToString()) {
      driver = one;
    }
  }
  if (driver == nullptr) {
    return NotFound("there is no engine {}{}", Quoted(name_or_url),
                    names.empty() ? "" : "; there are: " + JoinSome(names));
  }
  RETURN_IF_ERROR(
      EraseEngine(setting_.coordinator.ledger(), driver->spec().name()));
  driver->Stop(After(kRemovalGrace));
  setting_.coordinator.subscribers().Dismiss(driver->spec().run(),
                                             driver->spec().name());
  {
    const MutexLock lock(mutex_);
    drivers_.erase(driver->spec().name());
  }
  return driver->status();
}

Fleet::Drivers Fleet::DriversOf(const std::string& run) const {
  const MutexLock lock(mutex_);
  Drivers drivers;
  for (const auto& [name, driver] : drivers_) {
    if (run.empty() || driver->spec().run() == run) drivers.push_back(driver);
  }
  return drivers;
}

std::vector<v1::EngineStatus> Fleet::Describe(const std::string& run) const {
  std::vector<v1::EngineStatus> engines;
  for (const auto& driver : DriversOf(run)) engines.push_back(driver->status());
  return engines;
}

absl::StatusOr<std::vector<v1::EngineStatus>> Fleet::Await(
    const std::string& run, uint64_t version, double timeout,
    const Cancelled& cancelled) {
  RETURN_IF_ERROR(CheckSeconds("the timeout", timeout));
  const absl::StatusOr<RunRecord> record = setting_.coordinator.GetRun(run);
  if (version == 0) version = record.ok() ? record->current.number() : 1;

  std::map<std::shared_ptr<Driver>, uint64_t> asked;
  std::vector<v1::EngineStatus> engines;
  Drivers drivers;
  std::vector<std::string> late;
  WaitRecord wait(setting_.coordinator, run, version);
  Poll(After(timeout), [&] {
    const bool begun = wait.HasBegun();
    std::vector<std::string> behind;
    engines.clear();
    late.clear();
    drivers = DriversOf(run);
    for (const auto& driver : drivers) {
      if (!asked.contains(driver)) asked[driver] = driver->AskToLook();
      const bool fresh = driver->HasLooked(asked[driver]);
      std::string why = Shortfall(
          engines.emplace_back(driver->status_without_lag()), version);
      // Only now, or a quick update would hide that it was waited for.
      if (begun) driver->Hurry(version);
      if (begun && !why.empty()) {
        behind.push_back("engine " + driver->spec().name());
      }
      if (why.empty() && !fresh) why = "it has yet to answer";
      if (why.empty()) continue;
      late.push_back(
          fmt::format("{} ({})", Quoted(driver->spec().name()), why));
    }
    wait.NoteBehind(std::move(behind));
    return late.empty() || cancelled();
  });
  if (timeout > 0) wait.Store();
  if (engines.empty()) {
    return NotFound("run {} has no engines: add one with `unstick engines add`",
                    Quoted(run));
  }
  if (late.empty()) {
    for (size_t i = 0; i < engines.size(); ++i) drivers[i]->AddLag(engines[i]);
    return engines;
  }
  const bool at_hand = record.ok() && record->current.weights_held() &&
                       record->current.number() >= version;
  return TimedOut("waited {} s for version {}{} to be served by {}", timeout,
                  version, at_hand ? "" : ", which had yet to be published,",
                  JoinSome(late, "; "));
}

}  // namespace unstick
