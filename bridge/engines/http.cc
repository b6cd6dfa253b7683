#include "bridge/engines/http.h"

#include <httplib.h>

#include <future>
#include <nlohmann/json.hpp>

#include "base/text.h"

namespace unstick {
namespace {

constexpr time_t kConnectSeconds = 3;
constexpr size_t kLargestAnswer = size_t{256} << 20;
constexpr size_t kLongestComplaint = 600;

Json Parse(const std::string& text) {
  // Parsing needs no stack, but copying does.
  bool too_deep = false;
  Json json = Json::parse(
      text,
      [&](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
        too_deep |= depth > 64;
        return !too_deep;
      },
      /*allow_exceptions=*/false);
  if (json.is_discarded() || too_deep) return text;
  return json;
}

std::string Complaint(const Json& answer, const std::string& text) {
  for (const char* at : {"/error/message", "/message", "/detail", "/error"}) {
    const std::string said = TextAt(answer, at);
    if (!said.empty()) return Printable(said.substr(0, kLongestComplaint));
  }
  return Printable(text.substr(0, kLongestComplaint));
}

absl::StatusOr<Json> AnswerOf(const std::string& call, int code,
                              const std::string& text) {
  Json answer = Parse(text);
  if (code == 404 || code == 405) return NotFound("it has no route {}", call);
  if (code == 401 || code == 403) {
    return Refused("it answers {} with {}: give its API key", call, code);
  }
  if (code / 100 != 2) {
    return Internal("it answers {} with {}: {}", call, code,
                    Complaint(answer, text));
  }
  if (At(answer, "/success") == false) {
    return Internal("it says that {} failed: {}", call,
                    Complaint(answer, text));
  }
  return answer;
}

}  // namespace

absl::StatusOr<Json> Http::Get(const std::string& path) const {
  return Call("GET", path, "");
}

absl::StatusOr<Json> Http::Post(const std::string& path) const {
  return Call("POST", path, "{}");
}

absl::StatusOr<Json> Http::Post(const std::string& path,
                                const Json& body) const {
  return Call("POST", path,
              body.dump(-1, ' ', false, Json::error_handler_t::replace));
}

Http Http::Within(double seconds) const {
  return {url_, api_key_, std::min(seconds, timeout_), cancelled_};
}

Http Http::Until(Cancelled cancelled) const {
  return {url_, api_key_, timeout_,
          [first = cancelled_, second = std::move(cancelled)] {
            return first() || second();
          }};
}

absl::StatusOr<Json> Http::Call(const char* method, const std::string& path,
                                std::string body) const {
  const std::string call =
      fmt::format("{} {}", method, path.substr(0, path.find('?')));
  if (cancelled_()) return absl::CancelledError(call + " was called off");
  httplib::Client client(url_.Origin());
  client.set_connection_timeout(kConnectSeconds);
  client.set_read_timeout(static_cast<time_t>(timeout_) + 2);
  client.set_write_timeout(static_cast<time_t>(timeout_) + 2);
  client.set_tcp_nodelay(true);
  if (!api_key_.empty()) client.set_bearer_token_auth(api_key_);

  httplib::Request request;
  request.method = method;
  request.path = url_.prefix + path;
  request.body = std::move(body);
  if (!request.body.empty()) {
    request.set_header("Content-Type", "application/json");
  }
  std::string text;
  request.content_receiver = [&](const char* data, size_t size,
                                 uint64_t /*offset*/, uint64_t /*total*/) {
    text.append(data, size);
    return text.size() <= kLargestAnswer;
  };

  // The library limits each read, and not the whole call.
  const Clock::time_point deadline = After(timeout_);
  std::future<httplib::Result> pending =
      std::async(std::launch::async, [&] { return client.send(request); });
  while (pending.wait_for(Seconds(0.05)) != std::future_status::ready) {
    if (cancelled_() || Clock::now() >= deadline) client.stop();
  }
  const httplib::Result result = pending.get();
  if (result) return AnswerOf(call, result->status, text);
  if (cancelled_()) return absl::CancelledError(call + " was called off");
  if (Clock::now() >= deadline) {
    return TimedOut("waited {} s for {} to answer {}", timeout_,
                    url_.ToString(), call);
  }
  if (result.error() == httplib::Error::Connection) {
    return Unavailable("nothing answers at {}", url_.ToString());
  }
  return Unavailable("the connection to {} failed during {} ({})",
                     url_.ToString(), call, httplib::to_string(result.error()));
}

const Json& At(const Json& json, const std::string& pointer) {
  static const Json nothing;
  const Json::json_pointer place(pointer);
  return json.contains(place) ? json.at(place) : nothing;
}

std::string TextAt(const Json& json, const std::string& pointer) {
  const Json& value = At(json, pointer);
  return value.is_string() ? value.get<std::string>() : "";
}

}  // namespace unstick
