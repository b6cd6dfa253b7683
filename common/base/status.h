// Making and passing on absl::Status.
#ifndef UNSTICK_BASE_STATUS_H_
#define UNSTICK_BASE_STATUS_H_

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <fmt/core.h>

#include <cerrno>
#include <string>
#include <string_view>
#include <utility>

#define RETURN_IF_ERROR(expression)                         \
  do {                                                      \
    if (absl::Status failed = (expression); !failed.ok()) { \
      return failed;                                        \
    }                                                       \
  } while (false)

#define UNSTICK_JOIN_INNER(a, b) a##b
#define UNSTICK_JOIN(a, b) UNSTICK_JOIN_INNER(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define UNSTICK_ASSIGN_OR_RETURN(result, target, expression) \
  auto result = (expression);                                \
  if (!result.ok()) return result.status();                  \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define ASSIGN_OR_RETURN(target, expression) \
  UNSTICK_ASSIGN_OR_RETURN(UNSTICK_JOIN(result_, __LINE__), target, expression)

namespace unstick {

// Distributions build Abseil with a string_view of its own.
inline std::string MessageOf(const absl::Status& status) {
  return {status.message().data(), status.message().size()};
}

template <absl::StatusCode kCode>
struct ErrorMaker {
  template <typename... Args>
  absl::Status operator()(fmt::format_string<Args...> format,
                          Args&&... args) const {
    return {kCode, fmt::format(format, std::forward<Args>(args)...)};
  }
};

// Used like functions: Invalid("{} is empty", name).
// NOLINTBEGIN(readability-identifier-naming)
inline constexpr ErrorMaker<absl::StatusCode::kInvalidArgument> Invalid;
inline constexpr ErrorMaker<absl::StatusCode::kFailedPrecondition> Refused;
inline constexpr ErrorMaker<absl::StatusCode::kNotFound> NotFound;
inline constexpr ErrorMaker<absl::StatusCode::kDeadlineExceeded> TimedOut;
inline constexpr ErrorMaker<absl::StatusCode::kAborted> ShutOut;
inline constexpr ErrorMaker<absl::StatusCode::kResourceExhausted> Exhausted;
inline constexpr ErrorMaker<absl::StatusCode::kUnavailable> Unavailable;
inline constexpr ErrorMaker<absl::StatusCode::kDataLoss> WrongBits;
inline constexpr ErrorMaker<absl::StatusCode::kInternal> Internal;
// NOLINTEND(readability-identifier-naming)

// "`action` `object`: what errno says". Call it straight after the failure.
inline absl::Status SystemError(std::string_view action,
                                std::string_view object) {
  const int error = errno;
  return absl::ErrnoToStatus(error, fmt::format("{} {}", action, object));
}

inline absl::Status WithContext(std::string_view context,
                                const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), fmt::format("{}: {}", context, MessageOf(status))};
}

}  // namespace unstick

#endif  // UNSTICK_BASE_STATUS_H_
