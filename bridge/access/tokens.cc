#include "bridge/access/tokens.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_split.h>
#include <openssl/sha.h>

#include <vector>

#include "base/credentials.h"

namespace unstick {
namespace {

std::string HashOf(std::string_view token) {
  std::string hash(SHA256_DIGEST_LENGTH, '\0');
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(),
         reinterpret_cast<unsigned char*>(hash.data()));
  return hash;
}

std::vector<std::string> WordsOf(const std::string& text) {
  return absl::StrSplit(text, absl::ByAnyChar(" \t\r,"), absl::SkipEmpty());
}

}  // namespace

bool Allows(Scopes scopes, Right right) {
  if (scopes.admin) return true;
  switch (right) {
    case Right::kSeeStats:
      return true;
    case Right::kSeeManifest:
      return scopes.read || scopes.publish;
    case Right::kRead:
      return scopes.read;
    case Right::kPublish:
      return scopes.publish;
    case Right::kJoin:
      return scopes.read && scopes.publish;
    case Right::kAdminister:
      break;
  }
  return false;
}

std::string_view NeededFor(Right right) {
  switch (right) {
    case Right::kSeeStats:
      return "the scope stats";
    case Right::kSeeManifest:
      return "the scope read or publish";
    case Right::kRead:
      return "the scope read";
    case Right::kPublish:
      return "the scope publish";
    case Right::kJoin:
      return "the scopes read and publish";
    case Right::kAdminister:
      break;
  }
  return "the scope admin";
}

std::string TokenOfHeader(std::string_view value) {
  const std::vector<std::string> words = WordsOf(std::string(value));
  if (words.size() != 2) return "";
  const std::string scheme = absl::AsciiStrToLower(words[0]);
  if (scheme == "bearer") return words[1];
  std::string pair;
  if (scheme != "basic" || !absl::Base64Unescape(words[1], &pair)) return "";
  const size_t colon = pair.find(':');
  return colon == std::string::npos ? "" : pair.substr(colon + 1);
}

absl::StatusOr<Tokens> Tokens::Parse(const std::string& text) {
  Tokens tokens;
  const std::vector<std::string> lines = absl::StrSplit(text, '\n');
  for (size_t i = 0; i < lines.size(); ++i) {
    const std::string line = lines[i].substr(0, lines[i].find('#'));
    const std::vector<std::string> entries = absl::StrSplit(line, ';');
    for (const std::string& entry : entries) {
      RETURN_IF_ERROR(
          WithContext(fmt::format("line {}", i + 1), tokens.Add(entry)));
    }
  }
  if (tokens.size() == 0) return Invalid("there is no token in it");
  return tokens;
}

absl::Status Tokens::Add(const std::string& entry) {
  const std::vector<std::string> words = WordsOf(entry);
  if (words.empty()) return absl::OkStatus();
  Scopes scopes;
  bool valid = words.size() > 1;
  for (size_t i = 1; i < words.size(); ++i) {
    if (words[i] == "read") {
      scopes.read = true;
    } else if (words[i] == "publish") {
      scopes.publish = true;
    } else if (words[i] == "admin") {
      scopes.admin = true;
    } else {
      valid &= words[i] == "stats";
    }
  }
  if (!valid) {
    return Invalid(
        "write a token and then its scopes, out of stats, read, publish and "
        "admin");
  }
  RETURN_IF_ERROR(CheckToken(words[0]));
  if (by_hash_.emplace(HashOf(words[0]), scopes).second) {
    return absl::OkStatus();
  }
  return Invalid("this token is given twice");
}

std::optional<Scopes> Tokens::ScopesOf(std::string_view token) const {
  const auto found = by_hash_.find(HashOf(token));
  if (found == by_hash_.end()) return std::nullopt;
  return found->second;
}

}  // namespace unstick
