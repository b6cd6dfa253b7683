// What a driver believes of its engine, and what it does next. It does no I/O.
#ifndef UNSTICK_BRIDGE_ENGINES_POLICY_H_
#define UNSTICK_BRIDGE_ENGINES_POLICY_H_

#include <cstdint>
#include <span>
#include <string>

#include "bridge/engines/engine_server.h"

namespace unstick {

struct Belief {
  uint64_t held = 0;    // The version that it answers with. 0 if none is known.
  bool unfit = false;   // It has lost its weights, and must answer nobody.
  bool away = false;    // It did not answer the last look.
  bool loaded = false;  // It has held a version at some time.
  // A pause of ours failed, and nothing was written. It may take effect yet.
  bool stray_pause = false;
  EngineReading last = {};
};

// Takes in a look at the engine. Returns why that costs it its version, if so.
std::string Revise(Belief& belief, const EngineReading& reading);

// What to believe once a pause has failed, given what was believed before it.
Belief AfterFailedPause(Belief before, bool connection_lost);

struct Outlook {
  uint64_t available = 0;  // The current version, if its weights are at hand.
  bool retry_due = true;
  bool audit_due = false;
  bool share_served = true;  // Since its last pause.
  uint64_t awaited = 0;      // The newest version that somebody waits for.
};

// For how long an engine must serve after a pause, to have served `share` of
// the time.
double SecondsToServe(double paused_seconds, double share);
// Whether it goes on serving what it holds, whatever is available.
bool IsSpaced(const Belief& belief, const Outlook& outlook);

enum class Action : uint8_t {
  kRest,
  kPause,
  kResume,
  kUpdate,
  kSpotCheck,
  kAudit
};

Action NextAction(const Belief& belief, const Outlook& outlook);

double SecondsBeforeRetry(int failures);

// One of a group of engines that update in turn.
struct Replica {
  bool has_turn = false;
  bool wants_turn = false;
  bool answers = false;
  uint64_t held = 0;
  double seconds_down = 0;  // Since it last answered.
};

// The last one that answers waits for another to return, but not for longer
// than `patience` after that went down.
bool MayTakeTurn(const Replica& me, std::span<const Replica> others,
                 double patience);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_POLICY_H_
