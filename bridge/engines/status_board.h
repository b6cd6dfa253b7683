// An engine's status, which its driver writes and others read. Thread-safe.
#ifndef UNSTICK_BRIDGE_ENGINES_STATUS_BOARD_H_
#define UNSTICK_BRIDGE_ENGINES_STATUS_BOARD_H_

#include <cstdint>
#include <string>

#include "base/mutex.h"
#include "bridge/engines/policy.h"
#include "bridge/engines/route.h"

namespace unstick {

class StatusBoard {
 public:
  explicit StatusBoard(const v1::EngineSpec& spec);

  // Without its lag, which is no older than `since`.
  v1::EngineStatus Read() const;
  Clock::time_point since() const;

  void Identify(const Identity& identity, v1::EngineRoute route);
  void Show(v1::EngineState state, uint64_t serving, const std::string& error);
  void NoteAnswer();
  void NoteQuantizing(const std::string& method);
  // It holds no version, and so is at least one behind `current`.
  void NoteEmpty(uint64_t current);
  // Logs it, unless it is the same as the last.
  void NoteFault(const std::string& fault, bool wrong_weights = false);
  // It counts as serving that version only once it is shown so.
  void NoteLoad(uint64_t version, const Proof& proof, double pause_seconds);
  // Its next update is kept back for this long from now.
  void NoteSpacing(double seconds);

 private:
  mutable Mutex mutex_;
  v1::EngineStatus status_ ABSL_GUARDED_BY(mutex_);
  std::string logged_ ABSL_GUARDED_BY(mutex_);
  // When it first answered, lost its version or was last asleep.
  Clock::time_point since_ ABSL_GUARDED_BY(mutex_) = Clock::now();
  bool placed_ ABSL_GUARDED_BY(mutex_) =
      false;  // Whether `lag_from` has been set.
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_STATUS_BOARD_H_
