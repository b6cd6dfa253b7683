#include "bridge/engines/http.h"

#include <httplib.h>
#include <sys/socket.h>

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
  Http copy = *this;
  copy.timeout_ = std::min(seconds, timeout_);
  return copy;
}

Http Http::Until(Cancelled cancelled) const {
  Http copy = *this;
  copy.cancelled_ = [first = cancelled_, second = std::move(cancelled)] {
    return first() || second();
  };
  return copy;
}

class Http::Connection {
 public:
  explicit Connection(const Http& http)
      : http_(http), client_(http.url_.Origin()) {
    client_.set_connection_timeout(kConnectSeconds);
    client_.set_read_timeout(static_cast<time_t>(http.timeout_) + 2);
    client_.set_write_timeout(static_cast<time_t>(http.timeout_) + 2);
    client_.set_tcp_nodelay(true);
    // Or the kernel would go on sending a call that we have given up, and a
    // resume could arrive in the middle of a later load.
    client_.set_socket_options([](int socket) {
      const linger none = {.l_onoff = 1, .l_linger = 0};
      setsockopt(socket, SOL_SOCKET, SO_LINGER, &none, sizeof(none));
    });
    if (!http.api_key_.empty()) client_.set_bearer_token_auth(http.api_key_);
  }

  // If the server keeps the connection, the next call goes over it or fails.
  absl::StatusOr<Json> GetAndPin(const std::string& path) {
    client_.set_keep_alive(true);
    absl::StatusOr<Json> answer = Call("GET", path, "");
    client_.set_keep_alive(false);
    pinned_ = client_.is_socket_open() != 0;
    // The library would connect again in silence. No name has such an address.
    if (pinned_) client_.set_address_family(AF_PACKET);
    return answer;
  }

  absl::StatusOr<Json> Call(const char* method, const std::string& path,
                            std::string body);

 private:
  const Http& http_;
  httplib::Client client_;
  bool pinned_ = false;
};

absl::StatusOr<Json> Http::Call(const char* method, const std::string& path,
                                std::string body) const {
  Connection connection(*this);
  const PauseTest* test = *pause_test_;
  if (test != nullptr && std::string_view(method) == "POST") {
    ASSIGN_OR_RETURN(const bool paused,
                     test->read(connection.GetAndPin(test->path)));
    if (!paused) {
      return Unavailable(
          "it is no longer paused, so it has restarted or been resumed");
    }
  }
  return connection.Call(method, path, std::move(body));
}

absl::StatusOr<Json> Http::Connection::Call(const char* method,
                                            const std::string& path,
                                            std::string body) {
  const std::string call =
      fmt::format("{} {}", method, path.substr(0, path.find('?')));
  if (http_.cancelled_()) return absl::CancelledError(call + " was called off");
  httplib::Request request;
  request.method = method;
  request.path = http_.url_.prefix + path;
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
  const Clock::time_point deadline = After(http_.timeout_);
  std::future<httplib::Result> pending =
      std::async(std::launch::async, [&] { return client_.send(request); });
  while (pending.wait_for(Seconds(0.05)) != std::future_status::ready) {
    if (http_.cancelled_() || Clock::now() >= deadline) client_.stop();
  }
  const httplib::Result result = pending.get();
  if (result) return AnswerOf(call, result->status, text);
  if (http_.cancelled_()) return absl::CancelledError(call + " was called off");
  if (Clock::now() >= deadline) {
    return TimedOut("waited {} s for {} to answer {}", http_.timeout_,
                    http_.url_.ToString(), call);
  }
  if (result.error() == httplib::Error::Connection && !pinned_) {
    return Unavailable("nothing answers at {}", http_.url_.ToString());
  }
  return Unavailable("the connection to {} failed during {} ({})",
                     http_.url_.ToString(), call,
                     httplib::to_string(result.error()));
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
