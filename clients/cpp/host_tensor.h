// A caller's tensor in host memory, as Publisher and Subscriber take it.
#ifndef UNSTICK_CLIENTS_CPP_HOST_TENSOR_H_
#define UNSTICK_CLIENTS_CPP_HOST_TENSOR_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "kernels/cpu/view.h"
#include "model/layout.h"

namespace unstick {

template <typename Void>
struct BasicHostTensor {
  std::string name;
  Dtype dtype = Dtype::kFloat32;
  Shape shape;  // Of the whole tensor.
  Void* data = nullptr;
  std::optional<Region> region = {};  // What `data` holds. Default: all of it.
  // In bytes, for each dimension of the region; a flat range has one.
  // Empty if the elements are packed.
  std::vector<int64_t> strides = {};
};

using MasterTensor = BasicHostTensor<const void>;
using TargetTensor = BasicHostTensor<void>;

// Tensors in the kernels' and the protocol's terms. Names with the same memory
// become a tie, with one shard between them. It must not outlive the tensors.
class HostTensors {
 public:
  template <typename Void>
  static absl::StatusOr<HostTensors> Of(
      std::span<const BasicHostTensor<Void>> tensors, std::vector<Tie> ties);

  HostTensors(HostTensors&&) = default;
  HostTensors& operator=(HostTensors&&) = default;

  const Layout& layout() const { return layout_; }
  std::span<const cpu::View> views() const { return views_; }

 private:
  HostTensors() = default;

  Layout layout_;
  std::vector<Shape> extents_;  // The views point into these.
  std::vector<cpu::View> views_;
};

}  // namespace unstick

#endif  // UNSTICK_CLIENTS_CPP_HOST_TENSOR_H_
