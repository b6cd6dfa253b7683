// Every implementation of the pass that this machine can run, as a test
// parameter.
#ifndef UNSTICK_TESTS_KERNELS_BACKENDS_H_
#define UNSTICK_TESTS_KERNELS_BACKENDS_H_

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "kernels/core/pass.h"

namespace unstick::testing {

struct Backend {
  std::string name;
  std::function<std::vector<Tally>(std::span<const PassJob>, Draw)> run;
  int64_t target = 0;  // A Highway target, or 0.
};

inline void PrintTo(const Backend& backend, std::ostream* out) {
  *out << backend.name;
}

std::vector<Backend> AllBackends();

// Forces the backend's target, or skips the test if the processor lacks it.
class BackendTest : public ::testing::TestWithParam<Backend> {
 protected:
  void SetUp() override;
  void TearDown() override;

  static Tally Pass(std::span<const PassJob> jobs, Draw draw);
  static Tally Pass(const PassJob& job, Draw draw = {}) {
    return Pass({&job, 1}, draw);
  }
};

template <typename T>
const std::byte* Bytes(const std::vector<T>& values) {
  return reinterpret_cast<const std::byte*>(values.data());
}

template <typename T>
std::byte* Bytes(std::vector<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

}  // namespace unstick::testing

#define FOR_ALL_BACKENDS(suite)                                         \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::ValuesIn(AllBackends()), \
                           ::testing::PrintToStringParamName())

#endif  // UNSTICK_TESTS_KERNELS_BACKENDS_H_
