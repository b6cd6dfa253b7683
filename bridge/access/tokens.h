// Who may do what. docs/access.md has the table.
#ifndef UNSTICK_BRIDGE_ACCESS_TOKENS_H_
#define UNSTICK_BRIDGE_ACCESS_TOKENS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "base/status.h"

namespace unstick {

// Any caller that has scopes at all may read statistics.
struct Scopes {
  bool read = false;
  bool publish = false;
  bool admin = false;
};

enum class Right : uint8_t {
  kSeeStats,
  kSeeManifest,
  kRead,
  kPublish,
  kJoin,
  kAdminister,
};

bool Allows(Scopes scopes, Right right);

// Such as "the scope read".
std::string_view NeededFor(Right right);

// The token in the value of an Authorization header: a bearer's, or Basic's
// password. Empty if there is none.
std::string TokenOfHeader(std::string_view value);

class Tokens {
 public:
  // Lines of `TOKEN SCOPE[,SCOPE...]`, which a semicolon may end too. Errors
  // quote nothing, since any word might be a token.
  static absl::StatusOr<Tokens> Parse(const std::string& text);

  std::optional<Scopes> ScopesOf(std::string_view token) const;
  size_t size() const { return by_hash_.size(); }

 private:
  absl::Status Add(const std::string& entry);

  // So the time that a comparison takes says nothing of a token.
  std::map<std::string, Scopes> by_hash_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ACCESS_TOKENS_H_
