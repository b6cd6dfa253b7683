// Whether an engine can serve an adapter run exactly, and under which name.
#ifndef UNSTICK_BRIDGE_ENGINES_ADAPTER_H_
#define UNSTICK_BRIDGE_ENGINES_ADAPTER_H_

#include <string>

#include "bridge/engines/route.h"

namespace unstick {

bool IsAdapter(const Shipment& shipment);

// Refuses what the run's files and the engine's settings rule out. The plug-in
// finds out the rest. It does no I/O.
absl::Status CheckAdapter(const Shipment& shipment, const v1::EngineSpec& spec,
                          v1::EngineRoute route, const Identity& engine);

// The path by which a server knows the run's adapter.
std::string AdapterSource(const v1::EngineSpec& spec);

// Refuses to put a whole model beneath an adapter that the run has left there.
absl::Status CheckNoAdapterLeft(const Http& http, const v1::EngineSpec& spec,
                                const Identity& engine);

// The run's name in the server's list of models, by which clients ask for the
// adapter.
class AdapterName {
 public:
  explicit AdapterName(const RouteContext& context)
      : context_(context), source_(AdapterSource(context.spec)) {}

  const std::string& source() const { return source_; }

  // Refuses a name that the server would not give to the adapter.
  absl::Status CheckFree() const;
  // kDataLoss if requests for the name would not get this adapter.
  absl::Status CheckListed() const;

 private:
  const RouteContext context_;
  const std::string source_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_ADAPTER_H_
