// A real `unstick coordinator` on loopback, for as long as this lives.
#ifndef UNSTICK_BENCH_COORDINATOR_PROCESS_H_
#define UNSTICK_BENCH_COORDINATOR_PROCESS_H_

#include <sys/types.h>

#include <ctime>
#include <memory>
#include <string>

#include "base/address.h"
#include "base/file.h"

namespace unstick::bench {

class CoordinatorProcess {
 public:
  // Its ledger is in a new folder under TMPDIR.
  static absl::StatusOr<std::unique_ptr<CoordinatorProcess>> Start(
      const std::string& executable);
  CoordinatorProcess(const CoordinatorProcess&) = delete;
  CoordinatorProcess& operator=(const CoordinatorProcess&) = delete;
  ~CoordinatorProcess();

  const Address& address() const { return address_; }
  // Of all its threads, in and out of the kernel.
  double CpuSeconds() const;

 private:
  CoordinatorProcess() = default;

  absl::Status Spawn(const std::string& executable);
  absl::Status ReadAddress();

  std::string directory_;
  pid_t pid_ = 0;
  clockid_t clock_ = 0;
  Descriptor output_;
  Address address_;
};

}  // namespace unstick::bench

#endif  // UNSTICK_BENCH_COORDINATOR_PROCESS_H_
