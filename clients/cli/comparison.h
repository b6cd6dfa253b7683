// The sticking between two checkpoints, over all their weights.
#ifndef UNSTICK_CLIENTS_CLI_COMPARISON_H_
#define UNSTICK_CLIENTS_CLI_COMPARISON_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "clients/cli/console.h"
#include "clients/cli/float_checkpoint.h"
#include "unstick/v1/stats.pb.h"

namespace unstick::cli {

struct ComparisonOptions {
  uint64_t before_step = 0;
  uint64_t after_step = 1;
  v1::Detail detail = v1::DETAIL_UNSPECIFIED;
  size_t worst = 0;  // Limits the tensors. 0 means all.
};

struct Comparison {
  ComparisonOptions options;
  Rounding rounding;
  v1::Sticking model;
  std::vector<v1::Part> parts;  // Layers in their order, or the worst first.
  std::vector<std::string> left_out;
  uint64_t narrow = 0;  // Weights stored in 16 bits, and so served as they are.
  // False if the weights that changed have mostly been rounded already. The
  // figures then tell only which of them did.
  bool masters = true;
};

// The tensors must be the same, but for 16-bit ones that have become fp32.
absl::StatusOr<Comparison> Compare(FloatCheckpoint& before,
                                   FloatCheckpoint& after,
                                   const ComparisonOptions& options,
                                   Progress& progress);

}  // namespace unstick::cli

#endif  // UNSTICK_CLIENTS_CLI_COMPARISON_H_
