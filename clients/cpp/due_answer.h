// Holds a sidecar to the protocol's order, so that no stray message is taken
// for a success.
#ifndef UNSTICK_CLIENTS_CPP_DUE_ANSWER_H_
#define UNSTICK_CLIENTS_CPP_DUE_ANSWER_H_

#include <algorithm>
#include <initializer_list>
#include <string>

#include "clients/cpp/connection.h"

namespace unstick {

// The next response, if it is of one of the kinds that are `due`.
template <typename Request, typename Response>
absl::StatusOr<Response> ReceiveDue(
    Session<Request, Response>& stream, double timeout,
    std::initializer_list<typename Response::KindCase> due) {
  absl::StatusOr<Response> response = stream.Receive(timeout);
  if (!response.ok() || std::ranges::count(due, response->kind_case()) > 0) {
    return response;
  }
  const auto name = [](int kind) -> std::string {
    const auto* field = Response::descriptor()->FindFieldByNumber(kind);
    return field == nullptr ? "an unknown message" : std::string(field->name());
  };
  return Internal("the sidecar answered out of order: {} instead of {}",
                  name(response->kind_case()), name(*due.begin()));
}

}  // namespace unstick

#endif  // UNSTICK_CLIENTS_CPP_DUE_ANSWER_H_
