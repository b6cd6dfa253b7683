// Reads JSON that anyone may have written.
#ifndef UNSTICK_CHECKPOINT_JSON_H_
#define UNSTICK_CHECKPOINT_JSON_H_

#include <cstddef>
#include <nlohmann/json.hpp>
#include <string_view>

namespace unstick {

// Copying or comparing a value recurses, so a deep one overflows the stack.
inline constexpr int kMaxJsonDepth = 64;

// A value that is_discarded() if the text is not JSON, or is nested too deeply.
// The parser's own hook could count the depth too, but takes quadratic time.
inline nlohmann::json ParseJson(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size() && depth >= 0; ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\\') ++i;
    } else if (c == ']' || c == '}') {
      --depth;
    } else if ((c == '[' || c == '{') && ++depth > kMaxJsonDepth) {
      return nlohmann::json::value_t::discarded;
    }
  }
  return nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
}

}  // namespace unstick

#endif  // UNSTICK_CHECKPOINT_JSON_H_
