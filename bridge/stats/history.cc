#include "bridge/stats/history.h"

#include <algorithm>
#include <bit>

namespace unstick {
namespace {

// The members, in their stored order.
template <typename Moves>
auto CountsOf(Moves& moves) {
  return std::array{&moves.seen, &moves.moved, &moves.stuck,
                    &moves.stuck_nearest};
}

template <typename Sums>
auto RealsOf(Sums& sums) {
  return std::array{
      &sums.update,   &sums.delivered,        &sums.delivered_nearest,
      &sums.variance, &sums.variance_nearest, &sums.error[0],
      &sums.error[1], &sums.error[2]};
}

bool ReadMoves(std::span<const uint32_t> stored, TensorSums& sums) {
  if (stored.size() % 5 != 4) return false;
  auto next = stored.begin();
  for (uint32_t* count : CountsOf(sums.last)) *count = *next++;
  while (next != stored.end()) {
    if (*next >= kBinades) return false;
    for (uint32_t* count : CountsOf(sums.since_base[*next++])) *count = *next++;
  }
  return true;
}

}  // namespace

void DetailWriter::Add(const std::string& name, const TensorSums& sums) {
  one_.Clear();
  v1::TensorsRecord::Sums& stored = *one_.add_tensors();
  stored.set_name(name);
  stored.set_weights(sums.weights);
  stored.set_every(sums.every);
  stored.set_on_grid(sums.on_grid);
  stored.set_saturated(sums.saturated);
  if (sums.changed) stored.set_changed(*sums.changed);
  for (const uint32_t* count : CountsOf(sums.last)) stored.add_moves(*count);
  for (int binade = 0; binade < kBinades; ++binade) {
    if (sums.since_base[binade].seen == 0) continue;
    stored.add_moves(binade);
    for (const uint32_t* count : CountsOf(sums.since_base[binade])) {
      stored.add_moves(*count);
    }
  }
  stored.mutable_update_size()->Assign(sums.update_size.begin(),
                                       sums.update_size.end());
  for (const double* sum : RealsOf(sums)) stored.add_sums(*sum);
  one_.AppendToString(&bytes_);  // Joined messages merge.
  ++tensors_;
}

absl::StatusOr<std::vector<NamedSums>> FromRecord(
    const v1::TensorsRecord& record) {
  std::vector<NamedSums> tensors;
  tensors.reserve(record.tensors_size());
  for (const v1::TensorsRecord::Sums& stored : record.tensors()) {
    TensorSums& sums = tensors.emplace_back(NamedSums{stored.name(), {}}).sums;
    const auto reals = RealsOf(sums);
    if (!ReadMoves({stored.moves().data(),
                    stored.moves().data() + stored.moves_size()},
                   sums) ||
        stored.update_size_size() != kUpdateSizes ||
        stored.sums_size() != std::ssize(reals)) {
      return WrongBits("the statistics of a tensor are damaged");
    }
    sums.weights = stored.weights();
    sums.every = stored.every();
    sums.on_grid = stored.on_grid();
    sums.saturated = stored.saturated();
    if (stored.has_changed()) sums.changed = stored.changed();
    std::ranges::copy(stored.update_size(), sums.update_size.begin());
    int next = 0;
    for (double* sum : reals) *sum = stored.sums(next++);
  }
  return tensors;
}

bool KeepsDetail(uint64_t version, uint64_t current, size_t tensors) {
  const uint64_t recent =
      std::clamp<uint64_t>((1 << 16) / std::max<size_t>(tensors, 1), 2, 32);
  const uint64_t space = std::bit_ceil((current - version) / recent + 1);
  return version % space == 0;
}

}  // namespace unstick
