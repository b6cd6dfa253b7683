// What all output with --json has in common.
#ifndef UNSTICK_CLIENTS_CLI_JSON_H_
#define UNSTICK_CLIENTS_CLI_JSON_H_

#include <nlohmann/json.hpp>
#include <string>

namespace unstick::cli {

using Json = nlohmann::ordered_json;

inline std::string Dump(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

inline std::string Line(const Json& value) { return Dump(value) + "\n"; }

template <typename T>
Json OrNull(bool present, const T& value) {
  return present ? Json(value) : Json();
}

}  // namespace unstick::cli

#endif  // UNSTICK_CLIENTS_CLI_JSON_H_
