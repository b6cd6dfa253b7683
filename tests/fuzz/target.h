// What the fuzz targets share. A program holds those that are linked into it.
#ifndef UNSTICK_TESTS_FUZZ_TARGET_H_
#define UNSTICK_TESTS_FUZZ_TARGET_H_

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

#define REQUIRE(condition) \
  ::unstick::fuzz::Require(condition, #condition, __FILE__, __LINE__)

namespace unstick::fuzz {

struct Target {
  const char* name;
  // Inputs that are accepted.
  std::vector<std::string> (*seeds)();
  // Whether the input was accepted. Aborts if an invariant does not hold.
  bool (*run)(std::string_view input);
};

inline std::vector<Target>& Targets() {
  static std::vector<Target> targets;
  return targets;
}

inline bool Register(Target target) {
  Targets().push_back(target);
  return true;
}

inline void Require(bool holds, const char* text, const char* file, int line) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: this does not hold: %s\n", file, line, text);
  std::abort();
}

// Whether it failed, which bad input may only do with a message for people.
template <typename T>
bool IsRefused(const absl::StatusOr<T>& result) {
  if (result.ok()) return false;
  REQUIRE(!result.status().message().empty());
  REQUIRE(result.status().message().size() < 1 << 16);
  return true;
}

inline constexpr std::string_view kSeparator = "\n-8<-\n";

// Reads from the front. Past the end, numbers are 0 and parts are empty.
class Input {
 public:
  explicit Input(std::string_view bytes) : rest_(bytes) {}

  std::string_view rest() const { return rest_; }

  std::string_view Bytes(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  template <typename T = uint8_t>
  T Take() {
    T value = {};
    Bytes(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
    return value;
  }

  // Up to the next kSeparator.
  std::string Part() {
    std::string part(Bytes(rest_.find(kSeparator)));
    Bytes(kSeparator.size());
    return part;
  }

 private:
  std::string_view rest_;
};

inline std::string JoinParts(const std::vector<std::string>& parts) {
  std::string joined;
  for (const std::string& part : parts) joined.append(part).append(kSeparator);
  return joined;
}

// What Input::Take reads back as these values.
template <typename... T>
std::string Pack(const T&... values) {
  std::string bytes;
  (bytes.append(reinterpret_cast<const char*>(&values), sizeof(values)), ...);
  return bytes;
}

}  // namespace unstick::fuzz

#endif  // UNSTICK_TESTS_FUZZ_TARGET_H_
