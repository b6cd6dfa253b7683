// One way for weights to reach an engine. A route lasts until a load fails or
// the engine restarts, and one thread uses it.
#ifndef UNSTICK_BRIDGE_ENGINES_ROUTE_H_
#define UNSTICK_BRIDGE_ENGINES_ROUTE_H_

#include <any>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "bridge/coordinator/coordinator.h"
#include "bridge/engines/engine_server.h"
#include "bridge/engines/name_map.h"

namespace unstick {

// What all the engines of one coordinator share.
struct EngineSetting {
  Coordinator& coordinator;
  std::string address = {};  // Of this process, for clients on its host.
  std::string nccl = {};     // From --nccl or UNSTICK_NCCL. May be empty.
};

// All of it outlives the route.
struct RouteContext {
  const EngineSetting& setting;
  const v1::EngineSpec& spec;  // With its defaults filled in.
  const Http& http;
  EngineServer& server;
  const Cancelled& cancelled;
  // What a route leaves to the next. It is emptied when the engine restarts.
  std::any& notes;
};

// A run's tensors as one engine gets them.
struct Shipment {
  std::shared_ptr<const Definition> definition;
  SavedModel model;
  NameMap names;
};

// A version, which is leased while a route works with it.
struct Update {
  v1::Version version;
  std::shared_ptr<const Shipment>
      shipment;         // The same, until the definition changes.
  std::string digests;  // Of the run's tensors, in the manifest's order.
};

// What a load has shown. With neither kind of tensor it is unverified.
struct Proof {
  uint64_t read_back = 0;
  std::vector<std::string> received = {};
};

enum class Depth : uint8_t { kSpot, kFull };

class EngineRoute {
 public:
  virtual ~EngineRoute() = default;

  // Whatever can be done, or refused, while the engine still serves.
  virtual absl::Status Prepare(const Update& update) = 0;
  // If so, the version is not kept for Load, and no newer one takes its place.
  virtual bool PrepareTakesACopy() const { return false; }
  // If so, a version that has come during the drain is prepared in its place.
  virtual bool PreparesQuickly() const { return true; }
  // Into the paused engine, in full.
  virtual absl::StatusOr<Proof> Load(const Update& update) = 0;
  // kDataLoss if the last load is no longer there. Other errors prove nothing.
  // A spot check comes every second. One that the route cannot make is OK.
  virtual absl::Status Check(Depth depth) = 0;
};

// None of these does any I/O.
std::unique_ptr<EngineRoute> MakePluginRoute(const RouteContext& context);
std::unique_ptr<EngineRoute> MakeNcclRoute(const RouteContext& context);
std::unique_ptr<EngineRoute> MakeFolderRoute(const RouteContext& context);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_ROUTE_H_
