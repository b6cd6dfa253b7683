// Makes room for a run, and says which others have given way to it.
#ifndef UNSTICK_BRIDGE_SIDECAR_GIVING_WAY_H_
#define UNSTICK_BRIDGE_SIDECAR_GIVING_WAY_H_

#include <spdlog/spdlog.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "bridge/sidecar/weight_store.h"

namespace unstick {

// `tell` sends a message to the coordinator. Returns what it has logged.
template <typename Send>
std::vector<std::string> MakeRoomFor(WeightStore& store, const std::string& run,
                                     uint64_t size, const Send& tell) {
  std::vector<std::string> warnings;
  for (v1::Eviction& eviction : store.MakeRoom(run, size)) {
    spdlog::warn("{}", warnings.emplace_back(eviction.gave_way()));
    v1::ConnectMemberRequest news;
    *news.mutable_eviction() = std::move(eviction);
    tell(std::move(news));
  }
  return warnings;
}

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_GIVING_WAY_H_
