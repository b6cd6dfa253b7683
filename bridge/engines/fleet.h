// The engines that a coordinator drives. Thread-safe.
#ifndef UNSTICK_BRIDGE_ENGINES_FLEET_H_
#define UNSTICK_BRIDGE_ENGINES_FLEET_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "bridge/engines/driver.h"

namespace unstick {

class Fleet {
 public:
  explicit Fleet(Coordinator& coordinator) : setting_{coordinator} {}
  ~Fleet() { Stop(); }

  // Drives those of the ledger, and those `configured`, which take their place
  // and are not stored. None needs to be up yet. See EngineSetting.
  absl::Status Start(std::string address, std::string nccl,
                     const std::vector<v1::EngineSpec>& configured);
  void Stop();

  // As the calls of ControlService.
  absl::StatusOr<v1::EngineStatus> Add(const v1::EngineSpec& given,
                                       const Cancelled& cancelled);
  absl::StatusOr<v1::EngineStatus> Remove(const std::string& name_or_url);
  absl::StatusOr<std::vector<v1::EngineStatus>> Await(
      const std::string& run, uint64_t version, double timeout,
      const Cancelled& cancelled);

  // By name. An empty run means all.
  std::vector<v1::EngineStatus> Describe(const std::string& run) const;

 private:
  using Drivers = std::vector<std::shared_ptr<Driver>>;

  absl::StatusOr<std::shared_ptr<Driver>> MakeDriver(
      const v1::EngineSpec& given);
  Drivers DriversOf(const std::string& run) const;
  // Null if there is none of that name.
  std::shared_ptr<Driver> Named(const std::string& name) const;
  absl::Status CheckFree(const v1::EngineSpec& spec) const;

  EngineSetting setting_;
  Turns turns_;
  // Turns at adding, removing and stopping engines, which write the ledger and
  // wait for drivers. Nothing else waits for it.
  Mutex changing_ ABSL_ACQUIRED_BEFORE(mutex_);
  bool running_ ABSL_GUARDED_BY(changing_) = false;
  mutable Mutex mutex_;
  std::map<std::string, std::shared_ptr<Driver>> drivers_
      ABSL_GUARDED_BY(mutex_);  // By name.
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_FLEET_H_
