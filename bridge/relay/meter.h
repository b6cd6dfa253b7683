// How far one order has got, for the heartbeats. Thread-safe.
#ifndef UNSTICK_BRIDGE_RELAY_METER_H_
#define UNSTICK_BRIDGE_RELAY_METER_H_

#include <cstdint>
#include <map>

#include "base/mutex.h"
#include "unstick/v1/cluster.pb.h"

namespace unstick {

class Meter {
 public:
  void NoteWork() {
    const MutexLock lock(mutex_);
    ++work_;
  }
  // Bytes that have arrived, and are to be passed on to a peer.
  void NoteAtHand(uint32_t peer, uint64_t bytes) {
    const MutexLock lock(mutex_);
    hops_[peer].at_hand += bytes;
  }
  void NotePassedOn(uint32_t peer, uint64_t bytes) {
    const MutexLock lock(mutex_);
    hops_[peer].sent += bytes;
  }

  v1::Progress Read(uint64_t round) {
    const MutexLock lock(mutex_);
    v1::Progress progress;
    progress.set_round(round);
    progress.set_work(work_);
    for (const auto& [peer, hop] : hops_) {
      v1::Progress::Hop& out = *progress.add_hops();
      out.set_peer(peer);
      out.set_sent(hop.sent);
      out.set_backlog(hop.at_hand - hop.sent);
    }
    return progress;
  }

 private:
  struct Hop {
    uint64_t at_hand = 0;
    uint64_t sent = 0;
  };

  Mutex mutex_;
  uint64_t work_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint32_t, Hop> hops_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_RELAY_METER_H_
