// The buffers that sidecars of one host lend each other, in place of a
// transfer. Thread-safe.
#ifndef UNSTICK_BRIDGE_RELAY_LOANS_H_
#define UNSTICK_BRIDGE_RELAY_LOANS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "bridge/relay/subscriptions.h"

namespace unstick {

// The same for processes that can reach each other's buffer sockets.
absl::StatusOr<std::string> HostIdentity();

class Loans {
 public:
  struct Loan {
    std::shared_ptr<const SharedBuffer> buffer;
    // The same for as long as the lender's buffer keeps that content.
    std::pair<uint64_t, uint64_t> mark;
  };

  Loans(Device& device, WeightStore& store, Subscriptions& subscriptions)
      : device_(device), store_(store), subscriptions_(subscriptions) {}

  // The secret that a borrower must know.
  const std::string& key() const { return key_; }

  // For BufferServer.
  Packet Lend(std::string_view text, int client);
  // Whether another sidecar still maps some of this one's GPU memory.
  bool HasLentGpuMemory();

  // kUnavailable while the weights are yet to arrive there, and kUnimplemented
  // if this sidecar cannot map that one's memory. With `earlier`, it maps
  // nothing and fails unless that loan still holds.
  absl::StatusOr<Loan> Borrow(const v1::Duties::Peer& lender,
                              v1::LoanRequest request,
                              const Loan* earlier = nullptr);

  void FreeIdle();
  // Makes what it has mapped of that run idle.
  void ForgetRun(const std::string& run);

 private:
  struct Mapped {
    std::shared_ptr<const SharedBuffer> buffer;
    Clock::time_point used;
    std::string run;
  };

  absl::StatusOr<Loan> Find(const v1::LoanRequest& request);
  absl::StatusOr<Loan> Ask(const v1::Duties::Peer& lender,
                           const v1::LoanRequest& request, bool map);
  absl::StatusOr<std::shared_ptr<const SharedBuffer>> Map(
      const std::string& lender, const std::string& run,
      const v1::SharedBuffer& buffer, int fd, Descriptor socket);

  Device& device_;
  WeightStore& store_;
  Subscriptions& subscriptions_;
  const std::string key_ = RandomId();

  Mutex mutex_;
  // A borrower keeps its socket open for as long as it maps a GPU's memory.
  std::vector<Descriptor> borrowers_ ABSL_GUARDED_BY(mutex_);
  // They stay mapped for a while, since mapping is slow. By socket and buffer.
  std::map<std::pair<std::string, uint64_t>, Mapped> mapped_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_RELAY_LOANS_H_
