#include "bridge/access/gate.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/credentials.h"
#include "base/text.h"
#include "bridge/access/local_user.h"

namespace unstick {
namespace {

constexpr std::chrono::seconds kRefreshEvery(1);
constexpr double kSecondsBetweenWarnings = 10;

// gRPC does not say at which address the call came in, so all must agree.
absl::Status CheckUser(const Address& caller,
                       const std::vector<Address>& addresses) {
  bool known = false;
  for (const Address& address : addresses) {
    if (address.is_unix()) continue;
    const std::optional<uid_t> user = UserBehind(caller, address);
    if (!user) continue;
    known = true;
    if (*user == geteuid() || *user == 0) continue;
    return absl::PermissionDeniedError(
        "this server is another user's and has no tokens, so it shows only "
        "statistics");
  }
  if (known) return absl::OkStatus();
  return absl::PermissionDeniedError(
      "this server cannot tell which user is calling: use its Unix socket, or "
      "give it tokens");
}

}  // namespace

absl::StatusOr<std::unique_ptr<Gate>> Gate::Open(AccessOptions options) {
  std::unique_ptr<Gate> gate(new Gate(std::move(options)));
  const AccessOptions& given = gate->options_;
  RETURN_IF_ERROR(gate->TakeCertificate());
  if (given.has_tokens()) RETURN_IF_ERROR(gate->TakeTokens().status());
  return gate;
}

void Gate::SetAddresses(std::vector<Address> addresses) {
  const MutexLock lock(mutex_);
  if (std::exchange(addresses_, std::move(addresses)).empty() && IsOpen()) {
    spdlog::warn(
        "--insecure: anyone who can reach this server may do anything");
  }
}

absl::StatusOr<bool> Gate::TakeTokens() {
  const std::string& path = options_.tokens_file;
  std::string text = options_.tokens;
  if (!path.empty()) {
    ASSIGN_OR_RETURN(text, ReadSecretFile(path));
  }
  if (text == tokens_text_) return false;
  const std::string source = path.empty() ? "UNSTICK_TOKENS" : Printable(path);
  absl::StatusOr<Tokens> tokens = Tokens::Parse(text);
  RETURN_IF_ERROR(WithContext(source, tokens.status()));
  spdlog::info("{} from {}", Counted(tokens->size(), "token"), source);
  tokens_text_ = std::move(text);
  const MutexLock lock(mutex_);
  tokens_ = *std::move(tokens);
  return true;
}

std::shared_ptr<const Certificate> Gate::certificate() {
  const MutexLock lock(mutex_);
  return certificate_;
}

absl::Status Gate::TakeCertificate() {
  if (!options_.has_tls()) return absl::OkStatus();
  const std::shared_ptr<const Certificate> old = certificate();
  if (old != nullptr) {
    ASSIGN_OR_RETURN(const std::string chain,
                     ReadSecretFile(options_.tls_cert));
    ASSIGN_OR_RETURN(const std::string key, ReadSecretFile(options_.tls_key));
    if (chain == old->chain && key == old->key) return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(Certificate read,
                   Certificate::Read(options_.tls_cert, options_.tls_key));
  if (old != nullptr && read.IsEarly())
    return Invalid("{} is not valid yet", Printable(options_.tls_cert));
  if (old != nullptr)
    spdlog::info("a new certificate from {}", Printable(options_.tls_cert));
  const MutexLock lock(mutex_);
  certificate_ = std::make_shared<const Certificate>(std::move(read));
  return absl::OkStatus();
}

bool Gate::Refresh(Clock::time_point now) {
  if (now < next_refresh_) return false;
  next_refresh_ = now + kRefreshEvery;
  const absl::Status renewed = TakeCertificate();
  if (std::exchange(certificate_problem_, renewed) != renewed &&
      !renewed.ok()) {
    spdlog::warn("the earlier certificate stays in force: {}",
                 MessageOf(renewed));
  }
  if (options_.tokens_file.empty()) return false;
  const absl::StatusOr<bool> changed = TakeTokens();
  const absl::Status& status = changed.status();
  if (std::exchange(tokens_problem_, status) != status && !status.ok()) {
    spdlog::warn("the earlier tokens stay in force: {}", MessageOf(status));
  }
  return changed.ok() && std::exchange(just_changed_, *changed) && !*changed;
}

absl::Status Gate::Check(const Address& caller, std::string_view authorization,
                         Right right) {
  const MutexLock lock(mutex_);
  absl::Status verdict;
  if (options_.has_tokens()) {
    verdict = CheckScopes(authorization, right);
  } else if (right != Right::kSeeStats && !IsOpen()) {
    const std::vector<Address> addresses = addresses_;
    verdict = mutex_.Unlocked([&] { return CheckUser(caller, addresses); });
  }
  if (!verdict.ok() && Clock::now() >= next_warning_) {
    next_warning_ = After(kSecondsBetweenWarnings);
    spdlog::warn("refused a caller{}: {}",
                 caller.host.empty() ? "" : " at " + caller.ToString(),
                 MessageOf(verdict));
  }
  return verdict;
}

absl::Status Gate::CheckScopes(std::string_view authorization,
                               Right right) const {
  const std::string token = TokenOfHeader(authorization);
  if (token.empty()) {
    return absl::UnauthenticatedError(
        "a token is needed: give --token-file, UNSTICK_TOKEN_FILE or "
        "UNSTICK_TOKEN");
  }
  const std::optional<Scopes> scopes = tokens_.ScopesOf(token);
  if (!scopes) return absl::UnauthenticatedError("the token is not known");
  if (Allows(*scopes, right)) return absl::OkStatus();
  return absl::PermissionDeniedError(
      fmt::format("this needs a token with {}", NeededFor(right)));
}

// Not by --insecure alone, which a client may have put in the environment.
bool Gate::IsOpen() const {
  return !options_.has_tokens() &&
         !std::ranges::all_of(addresses_, &Address::IsLoopback);
}

}  // namespace unstick
