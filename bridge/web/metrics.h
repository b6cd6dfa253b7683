// Prometheus's view of the coordinator. No label holds a tensor's name or a
// version's number, and each has a limit. docs/monitoring.md lists them.
#ifndef UNSTICK_BRIDGE_WEB_METRICS_H_
#define UNSTICK_BRIDGE_WEB_METRICS_H_

#include <string>

#include "bridge/web/snapshot.h"

namespace unstick::web {

std::string MetricsText(const Snapshot& snapshot);

}  // namespace unstick::web

#endif  // UNSTICK_BRIDGE_WEB_METRICS_H_
