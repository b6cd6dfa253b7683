// What a run is: its rounding, its manifest, and the model's other files.
#ifndef UNSTICK_MODEL_DEFINITION_H_
#define UNSTICK_MODEL_DEFINITION_H_

#include <absl/container/flat_hash_map.h>

#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "kernels/core/digest.h"
#include "kernels/core/dtype.h"
#include "kernels/core/pass.h"
#include "kernels/core/region.h"
#include "kernels/core/rounding.h"

namespace unstick {

struct Tensor {
  std::string name;
  Shape shape;
  Dtype dtype = Dtype::kFloat32;  // As published.
  bool rounded = false;
  std::vector<std::string> aliases = {};  // Sorted.
  Dtype rounds_to = Dtype::kBfloat16;     // ServedDtype() of the run's mode.
  // Of a tensor that is served in fp8, and of its scale.
  std::optional<int> exponent = {};

  bool is_fp8() const { return rounded && exponent; }
  // The sidecars make it. Each of its entries is 2^exponent.
  bool is_scale() const { return !rounded && exponent; }
  Dtype served_dtype() const {
    if (is_fp8()) return Dtype::kFloat8E4m3fn;
    return rounded ? rounds_to : dtype;
  }
  uint64_t served_bytes() const {
    return ElementCount(shape) * SizeOf(served_dtype());
  }
  bool operator==(const Tensor&) const = default;
};

// A job that serves the tensor, once it has its strip and its pointers.
PassJob JobFor(const Tensor& tensor, uint64_t seed);

// A run's tensors, sorted by name.
class Manifest {
 public:
  Manifest() = default;
  explicit Manifest(std::vector<Tensor> tensors);

  const std::vector<Tensor>& tensors() const { return tensors_; }
  uint64_t served_bytes() const { return served_bytes_; }

  // The position of the tensor with this name or alias.
  std::optional<size_t> Find(const std::string& name) const;

  bool operator==(const Manifest& other) const {
    return tensors_ == other.tensors_;
  }

 private:
  std::vector<Tensor> tensors_;
  absl::flat_hash_map<std::string, size_t> position_;
  uint64_t served_bytes_ = 0;
};

// How `given` departs from `run`, one phrase each. Aliases are not compared.
std::vector<std::string> Differences(const Manifest& run,
                                     const Manifest& given);

// One digest for a whole version, from its tensors' digests.
Digest ModelDigest(const Manifest& manifest, std::span<const Digest> tensors);

// Shell globs.
using Patterns = std::set<std::string>;

// By the names of the tensors that are served in fp8.
using Exponents = std::map<std::string, int>;

// File name to content.
using ModelFiles = std::map<std::string, std::string>;

// A tensor as a checkpoint has it. model.proto describes the fields.
struct SavedTensor {
  struct Part {
    std::string tensor;
    Box source;
    Box target;

    bool operator==(const Part&) const = default;
  };

  std::string name;
  std::vector<std::string> aliases;
  Shape shape;
  bool transposed = false;
  std::vector<Part> parts = {};

  bool operator==(const SavedTensor&) const = default;
};

// Only the saved tensors that differ from the run's.
using CheckpointLayout = std::vector<SavedTensor>;

struct Definition {
  Rounding rounding;
  Patterns keep;
  Manifest manifest;
  ModelFiles files;
  CheckpointLayout layout = {};

  bool operator==(const Definition&) const = default;
};

// What a publisher asks for. Whatever is absent is inherited from the run.
struct Settings {
  std::optional<uint64_t> seed = {};
  std::optional<Mode> mode = {};
  std::optional<uint64_t> redraw_every = {};
  std::optional<Patterns> keep = {};
  bool afresh = false;  // Inherit nothing, and replace the definition.
  ModelFiles files = {};
  std::optional<CheckpointLayout> layout = {};
  std::optional<Format> format = {};
  // Which tensors fp8 is for, as in unstick.v1.Settings. Empty means absent.
  Patterns quantize = {};
  Exponents exponents = {};
};

}  // namespace unstick

#endif  // UNSTICK_MODEL_DEFINITION_H_
