#include "base/credentials.h"

#include <absl/strings/ascii.h>

#include <algorithm>

#include "base/file.h"
#include "base/mutex.h"
#include "base/text.h"

namespace unstick {
namespace {

constexpr size_t kShortestToken = 16;
constexpr size_t kLongestToken = 1024;
constexpr uint64_t kLargestSecretFile = 4 << 20;

absl::StatusOr<std::string> TokenIn(const std::string& path) {
  ASSIGN_OR_RETURN(std::string token, ReadSecretFile(path));
  absl::StripAsciiWhitespace(&token);
  RETURN_IF_ERROR(WithContext(Printable(path), CheckToken(token)));
  return token;
}

Credentials WithEnvironment(Credentials given) {
  if (given.token.empty() && given.token_file.empty()) {
    given.token = Environment("UNSTICK_TOKEN");
    given.token_file = Environment("UNSTICK_TOKEN_FILE");
  }
  absl::StripAsciiWhitespace(&given.token);
  if (given.tls_ca.empty()) given.tls_ca = Environment("UNSTICK_TLS_CA");
  const std::string word =
      absl::AsciiStrToLower(Environment("UNSTICK_INSECURE"));
  given.insecure |=
      word == "1" || word == "true" || word == "yes" || word == "on";
  return given;
}

}  // namespace

absl::Status CheckToken(std::string_view token) {
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) ||
           std::string_view("-._~+/=").find(c) != std::string_view::npos;
  };
  if (token.size() >= kShortestToken && token.size() <= kLongestToken &&
      std::ranges::all_of(token, allowed)) {
    return absl::OkStatus();
  }
  return Invalid("a token must be {} to {} letters, digits or signs of -._~+/=",
                 kShortestToken, kLongestToken);
}

absl::StatusOr<std::string> ReadSecretFile(const std::string& path) {
  ASSIGN_OR_RETURN(std::string text, ReadWholeFile(path, kLargestSecretFile));
  if (text.find('\0') != std::string::npos) {
    return Invalid("{} is not text in UTF-8: save it as that", Printable(path));
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

class Passport::TokenFile {
 public:
  TokenFile(std::string path, std::string token, Warn warn)
      : path_(std::move(path)),
        warn_(std::move(warn)),
        last_good_(std::move(token)) {}

  std::string Read() {
    const absl::StatusOr<std::string> read = TokenIn(path_);
    bool news = false;
    std::string token;
    {
      const MutexLock lock(mutex_);
      if (read.ok()) last_good_ = *read;
      news = std::exchange(problem_, read.status()) != read.status();
      token = last_good_;
    }
    // `warn_` is the user's, and may make calls of its own.
    if (news && !read.ok() && warn_) {
      warn_("the earlier token stays in use: " + MessageOf(read.status()));
    }
    return token;
  }

 private:
  const std::string path_;
  const Warn warn_;
  Mutex mutex_;
  std::string last_good_ ABSL_GUARDED_BY(mutex_);
  absl::Status problem_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<Passport> Passport::For(const Address& address,
                                       Credentials credentials, Warn warn) {
  Passport passport;
  if (address.is_unix()) return passport;
  credentials = WithEnvironment(std::move(credentials));
  if (!credentials.token_file.empty()) {
    ASSIGN_OR_RETURN(passport.token_, TokenIn(credentials.token_file));
    passport.token_file_ = std::make_shared<TokenFile>(
        credentials.token_file, passport.token_, std::move(warn));
  } else if (!credentials.token.empty()) {
    RETURN_IF_ERROR(CheckToken(credentials.token));
    passport.token_ = credentials.token;
  }
  if (!credentials.tls_ca.empty()) {
    ASSIGN_OR_RETURN(passport.authorities_, ReadSecretFile(credentials.tls_ca));
    if (passport.authorities_.find("-----BEGIN CERTIFICATE-----") ==
        std::string::npos) {
      return Invalid("{} holds no certificate in PEM",
                     Printable(credentials.tls_ca));
    }
  } else if (!passport.token_.empty() && !address.IsLoopback() &&
             !credentials.insecure) {
    return Refused(
        "the token would travel to {} unencrypted: give --tls-ca "
        "(UNSTICK_TLS_CA), or --insecure (UNSTICK_INSECURE=1) if that network "
        "is trusted",
        address.ToString());
  }
  return passport;
}

std::string Passport::Token() const {
  return token_file_ ? token_file_->Read() : token_;
}

}  // namespace unstick
