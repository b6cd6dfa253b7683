// JSON over HTTP, to one server. It follows no redirect and uses no proxy.
// Thread-safe.
#ifndef UNSTICK_BRIDGE_ENGINES_HTTP_H_
#define UNSTICK_BRIDGE_ENGINES_HTTP_H_

#include <atomic>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <utility>

#include "base/wait.h"
#include "bridge/engines/url.h"

namespace unstick {

using Json = nlohmann::json;

// How to ask a server whether it is paused.
struct PauseTest {
  const char* path;  // For a GET.
  absl::StatusOr<bool> (*read)(const absl::StatusOr<Json>& answer);
};

// Errors name the call and quote the server. They are kUnavailable without a
// connection, kDeadlineExceeded, kCancelled, kNotFound for a route that it does
// not have, kFailedPrecondition for a wrong key, and otherwise kInternal.
class Http {
 public:
  Http(Url url, std::string api_key, double timeout, Cancelled cancelled)
      : url_(std::move(url)),
        api_key_(std::move(api_key)),
        timeout_(timeout),
        cancelled_(std::move(cancelled)) {}

  const Url& url() const { return url_; }

  // `path` may have a query. An answer that is not JSON comes as a string.
  // One that says "success": false is an error.
  absl::StatusOr<Json> Get(const std::string& path) const;
  absl::StatusOr<Json> Post(const std::string& path) const;
  absl::StatusOr<Json> Post(const std::string& path, const Json& body) const;

  // The same server, with another limit on each call, or another way out.
  Http Within(double seconds) const;
  Http Until(Cancelled cancelled) const;

  // Until it is called with null, each POST, also of copies, goes only to a
  // server that has just passed `test` on the same connection. One that has
  // restarted since it was paused is serving, and must not be written to.
  void RequirePause(const PauseTest* test) { *pause_test_ = test; }

 private:
  class Connection;

  absl::StatusOr<Json> Call(const char* method, const std::string& path,
                            std::string body) const;

  Url url_;
  std::string api_key_;
  double timeout_;
  Cancelled cancelled_;
  std::shared_ptr<std::atomic<const PauseTest*>> pause_test_ =
      std::make_shared<std::atomic<const PauseTest*>>(nullptr);
};

// What is at a JSON pointer such as "/data/0/id", or null. It never throws.
const Json& At(const Json& json, const std::string& pointer);
// The same, or empty unless that is a string.
std::string TextAt(const Json& json, const std::string& pointer);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_HTTP_H_
