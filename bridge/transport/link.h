// A sidecar's hold on one link process. Thread-safe, but one round at a time
// carries over it. Destroying it kills the process.
#ifndef UNSTICK_BRIDGE_TRANSPORT_LINK_H_
#define UNSTICK_BRIDGE_TRANSPORT_LINK_H_

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <thread>

#include "base/file.h"
#include "base/mailbox.h"
#include "base/mutex.h"
#include "base/process.h"
#include "bridge/device/staging.h"
#include "unstick/v1/link.pb.h"

namespace unstick {

class Link {
 public:
  // News for the coordinator. It is called on the link's thread.
  using Report = std::function<void(v1::LinkReport)>;

  struct Transfer {
    bool send;
    uint32_t peer;
    std::shared_ptr<const SharedBuffer> buffer;
    uint64_t offset;
    uint64_t size;
  };

  static absl::StatusOr<std::unique_ptr<Link>> Start(
      const v1::LinkCommand::Start& start, Staging& staging, Report report);
  ~Link() { Close(); }

  void Connect(const v1::ConnectLink& connect);

  // Begins a group, whose `id` is not 0. The caller keeps the buffers until it
  // is done, or else until Close. If this fails, so does NextDone.
  void Carry(uint64_t id, std::span<const Transfer> group);
  // The id of a group that is done. kAborted once the link is broken or closed,
  // which the coordinator need not be told.
  absl::StatusOr<std::optional<uint64_t>> NextDone(Clock::time_point deadline) {
    return done_.Pop(deadline);
  }
  // Ends the process, so that nothing more is written to any buffer.
  void Close();

  // Whether it begins a group only once the one before is done.
  bool in_lockstep() const { return in_lockstep_; }
  // Where a round packs its pieces, and where their digests pass through.
  Staging::Area& slots() { return slots_; }
  Staging::Area& digests() { return digests_; }

  // Whether it has let go of every buffer that the sidecar has.
  bool IsTidy();

 private:
  Link(const v1::LinkCommand::Start& start, Staging& staging, Report report);

  void EndProcess();
  void Read();
  void Tell(const v1::LinkCommand& command, int attached = -1);
  void Map(const std::shared_ptr<const SharedBuffer>& buffer);
  void UnmapFreed();
  void Break(const std::string& reason);

  const uint64_t generation_;
  const bool in_lockstep_;
  const bool under_mps_;
  const Report report_;
  Descriptor socket_;
  std::unique_ptr<Process> process_;
  Staging::Area slots_;
  Staging::Area digests_;
  Mailbox<uint64_t> done_;
  std::atomic<bool> ended_ = false;

  Mutex mutex_;
  std::map<uint64_t, std::weak_ptr<const SharedBuffer>> mapped_
      ABSL_GUARDED_BY(mutex_);  // By id.
  int unmapping_ ABSL_GUARDED_BY(mutex_) = 0;

  std::jthread reader_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_TRANSPORT_LINK_H_
