// The page's files, which embed.cmake puts into the executable.
#ifndef UNSTICK_BRIDGE_WEB_ASSETS_H_
#define UNSTICK_BRIDGE_WEB_ASSETS_H_

#include <span>
#include <string_view>

namespace unstick::web {

struct Asset {
  std::string_view name;
  std::string_view bytes;
};

std::span<const Asset> Assets();

}  // namespace unstick::web

#endif  // UNSTICK_BRIDGE_WEB_ASSETS_H_
