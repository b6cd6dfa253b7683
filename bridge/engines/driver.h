// Keeps one engine on its run's current version, from a thread of its own.
#ifndef UNSTICK_BRIDGE_ENGINES_DRIVER_H_
#define UNSTICK_BRIDGE_ENGINES_DRIVER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>

#include "bridge/engines/leased_update.h"
#include "bridge/engines/status_board.h"
#include "bridge/engines/turns.h"

namespace unstick {

class Driver {
 public:
  // `spec` is complete, and `url` is its URL.
  Driver(const EngineSetting& setting, Turns& turns, v1::EngineSpec spec,
         Url url);
  ~Driver() { Stop(Clock::now()); }

  // Detects the engine now, and not on the thread. Only before Start.
  absl::Status Introduce();
  void Start();
  // An update that is under way has until `deadline` to end.
  void Stop(Clock::time_point deadline);
  void AskToStop() { stopping_ = true; }

  // The rest is thread-safe.
  const v1::EngineSpec& spec() const { return spec_; }
  v1::EngineStatus status() const;
  // The same in two parts, of which only the second asks the ledger.
  v1::EngineStatus status_without_lag() const { return board_.Read(); }
  void AddLag(v1::EngineStatus& status) const;

  // Asks for a new look at the engine. The status reflects one once HasLooked.
  uint64_t AskToLook();
  bool HasLooked(uint64_t asked) const { return answered_ >= asked; }
  // Somebody waits for `version`, so no spacing keeps the engine below it.
  void Hurry(uint64_t version);

 private:
  void Run();
  void Rest();
  // Returns whether the next step is due at once.
  bool Step();
  absl::Status Connect();
  absl::Status Look();
  Outlook LookAhead();
  bool TryUpdate();
  // All that comes before the pause. With 0, it chooses the version.
  absl::StatusOr<LeasedUpdate> Prepare(uint64_t version);
  absl::Status TakeNewest(LeasedUpdate& leased);
  template <typename Write>
  auto WhilePaused(const Write& write);
  absl::Status Deliver();
  absl::Status Pause();
  void EndStrayPause();
  void Space(double paused_seconds);
  void Check(Depth depth);
  absl::Status Verdict(const absl::Status& outcome) const;
  void NoteIfAnswered(const absl::Status& outcome);
  void Halt();
  void Fail(const std::string& why, bool wrong_weights = false);
  void Show();

  const EngineSetting& setting_;
  const v1::EngineSpec spec_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> updating_ = false;
  std::atomic<bool> cut_off_ = false;
  const Cancelled cancelled_;
  Http http_;
  StatusBoard board_;
  std::atomic<uint64_t> asked_ = 0;
  std::atomic<uint64_t> answered_ = 0;
  std::atomic<uint64_t> awaited_ = 0;

  // The thread's own.
  Turns::Member turn_;
  std::unique_ptr<EngineServer> server_;
  v1::EngineRoute route_kind_ = v1::ENGINE_ROUTE_UNSPECIFIED;
  std::unique_ptr<EngineRoute> route_;
  std::any route_notes_;
  std::shared_ptr<const Shipment> shipment_;
  Belief belief_;
  absl::Status out_of_sight_;  // Why this step learned nothing.
  std::string failure_;        // Stands until a load succeeds.
  int failures_ = 0;
  uint64_t current_ = 0;
  Clock::time_point retry_at_;
  Clock::time_point spaced_until_;
  bool spaced_ = false;  // As of the last step.
  Clock::time_point audited_;
  absl::Status unchecked_;  // Why the last check told nothing.
  Clock::time_point recheck_at_;

  std::thread thread_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_DRIVER_H_
