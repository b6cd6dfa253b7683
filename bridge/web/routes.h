// What each path answers. docs/monitoring.md lists them.
#ifndef UNSTICK_BRIDGE_WEB_ROUTES_H_
#define UNSTICK_BRIDGE_WEB_ROUTES_H_

#include <map>
#include <string>
#include <string_view>

#include "bridge/coordinator/channel.h"

namespace unstick::web {

// Both parts are decoded.
struct Target {
  std::string path;
  std::multimap<std::string, std::string> query;
};

struct Content {
  std::string_view type;
  std::string body;
};

absl::StatusOr<Content> Get(CoordinatorChannel& channel, const Target& target);

}  // namespace unstick::web

#endif  // UNSTICK_BRIDGE_WEB_ROUTES_H_
