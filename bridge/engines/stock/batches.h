// Cuts the work of an update into commands that fit the link's memory and its
// packets.
#ifndef UNSTICK_BRIDGE_ENGINES_STOCK_BATCHES_H_
#define UNSTICK_BRIDGE_ENGINES_STOCK_BATCHES_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "bridge/engines/stock/parameters.h"
#include "model/saved_model.h"
#include "unstick/v1/engine_link.pb.h"

namespace unstick {

// A batch has more bytes only if one tensor, or one parameter's sources, do.
inline constexpr uint64_t kBatchBytes = uint64_t{256} << 20;
inline constexpr int kBatchTensors = 64;

// A tensor under the engine's name for it.
struct Announced {
  std::string name;
  const Tensor* tensor;
};

struct SendBatch {
  v1::EngineLinkCommand::Stage stage;
  std::vector<Announced> announced;  // One for each broadcast.
};

// In the manifest's order, which keeps a layer's tensors together.
std::vector<SendBatch> SendBatches(const std::map<std::string, size_t>& sent,
                                   const SavedModel& model);

struct HashBatch {
  struct Use {
    std::string parameter;
    uint32_t tensor_rank;
    int recipe;
  };

  v1::EngineLinkCommand::Hash hash;
  std::vector<Use> uses;
};

std::vector<HashBatch> HashBatches(const Assignment& assignment,
                                   const Readings& readings,
                                   const SavedModel& model);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_STOCK_BATCHES_H_
