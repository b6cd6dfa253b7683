// How the sums of single tensors are stored, and which versions keep them.
#ifndef UNSTICK_BRIDGE_STATS_HISTORY_H_
#define UNSTICK_BRIDGE_STATS_HISTORY_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/status.h"
#include "figures/parts.h"
#include "unstick/v1/sticking_records.pb.h"

namespace unstick {

// Writes a TensorsRecord tensor by tensor, since a model may have 100,000.
class DetailWriter {
 public:
  void Add(const std::string& name, const TensorSums& sums);

  const std::string& bytes() const { return bytes_; }
  size_t tensors() const { return tensors_; }

 private:
  v1::TensorsRecord one_;
  std::string bytes_;
  size_t tensors_ = 0;
};

absl::StatusOr<std::vector<NamedSums>> FromRecord(
    const v1::TensorsRecord& record);

// True of the newest versions, and of older ones at ever wider spaces, so the
// number that are kept grows with the logarithm of `current`.
bool KeepsDetail(uint64_t version, uint64_t current, size_t tensors);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_HISTORY_H_
