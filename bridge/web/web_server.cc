#include "bridge/web/web_server.h"

#include <absl/strings/ascii.h>
#include <httplib.h>

#include <ctime>
#include <list>

#include "base/text.h"
#include "bridge/access/acceptor.h"
#include "bridge/web/connection.h"
#include "bridge/web/routes.h"

namespace unstick::web {
namespace {

// Trusted Types make the browser refuse any string as markup.
constexpr char kContentPolicy[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'";

constexpr size_t kMostClients = 64;

// Any port will do, since a tunnel may have another.
bool NamesLoopback(const std::string& header) {
  Address address;
  address.host = absl::AsciiStrToLower(header);
  if (!header.ends_with(']'))
    address.host = address.host.substr(0, address.host.rfind(':'));
  return address.IsLoopback();
}

// Drops the wishes that the library would grant at a cost: any number of
// ranges, and Brotli at its slowest.
void Simplify(httplib::Request& request) {
  request.ranges.clear();
  request.headers.erase("Expect");
  const std::string encodings = request.get_header_value("Accept-Encoding");
  request.headers.erase("Accept-Encoding");
  if (encodings.find("gzip") != std::string::npos)
    request.set_header("Accept-Encoding", "gzip");
}

// The page takes ages from it, as the browser's clock may be off.
std::string Date() {
  const time_t now = time(nullptr);
  tm parts = {};
  char text[64];
  return {text, strftime(text, sizeof(text), "%a, %d %b %Y %T GMT",
                         gmtime_r(&now, &parts))};
}

int CodeOf(const absl::Status& status) {
  if (absl::IsInvalidArgument(status)) return 400;
  return absl::IsNotFound(status) ? 404 : 500;
}

void Refuse(httplib::Response& response, int code, const std::string& why) {
  response.status = code;
  response.set_content(Printable(why) + "\n", "text/plain; charset=utf-8");
}

class Site final : public WebServer, private httplib::Server {
 public:
  Site(Address address, CoordinatorChannel& channel, Gate& gate, Health health)
      : address_(std::move(address)),
        channel_(channel),
        gate_(gate),
        health_(std::move(health)) {
    set_default_headers({{"Cache-Control", "no-store"},
                         {"Content-Security-Policy", kContentPolicy},
                         {"Cross-Origin-Resource-Policy", "same-origin"},
                         {"Referrer-Policy", "no-referrer"},
                         {"X-Content-Type-Options", "nosniff"}});
    // This comes before a body would be read.
    set_pre_routing_handler(
        [this](const httplib::Request& request, httplib::Response& response) {
          Handle(request, response);
          return HandlerResponse::Handled;
        });
  }

  absl::Status Listen() {
    RETURN_IF_ERROR(acceptor_.Listen(address_));
    acceptor_.Start([this](const Address&, int fd) { Take(Descriptor(fd)); });
    return absl::OkStatus();
  }

  const Address& address() const override { return address_; }

 private:
  // The oldest client makes room, so stalled ones keep nobody out.
  void Take(Descriptor socket) {
    clients_.remove_if([](const Connection& one) { return one.ended(); });
    if (clients_.size() == kMostClients) clients_.pop_front();
    const auto certificate = gate_.certificate();
    clients_.emplace_back(
        std::move(socket),
        certificate != nullptr ? certificate->context : nullptr,
        [this](httplib::Stream& stream) {
          bool closed = false;
          process_request(stream, /*close_connection=*/true, closed, Simplify);
        });
  }

  void Handle(const httplib::Request& request, httplib::Response& response) {
    response.set_header("Date", Date());
    // Otherwise any site could point its own name here, and read the answers.
    const std::string host = request.get_header_value("Host");
    if (address_.IsLoopback() && !host.empty() && !NamesLoopback(host)) {
      Refuse(response, 403,
             "this server is on loopback: call it localhost or 127.0.0.1, "
             "not " +
                 Quoted(host));
      return;
    }
    // For probes, which learn only whether it can serve.
    const bool probe = request.path == "/healthz";
    if (!probe && !gate_
                       .Check({}, request.get_header_value("Authorization"),
                              Right::kSeeStats)
                       .ok()) {
      // With Basic a browser asks for it, and sends it with each request.
      response.set_header("WWW-Authenticate", R"(Basic realm="Unstick")");
      Refuse(response, 401,
             "a known token is needed: send it as a bearer token, or as the "
             "password of any user name");
      return;
    }
    if (request.method != "GET" && request.method != "HEAD") {
      response.set_header("Allow", "GET, HEAD");
      Refuse(response, 405, "this server is read-only: use GET or HEAD");
      return;
    }
    if (probe && !health_().ok()) {
      Refuse(response, 503,
             "it cannot serve: `unstick ping` or its log says why");
      return;
    }
    const absl::StatusOr<Content> content =
        probe ? Content{"text/plain", "ok\n"}
              : web::Get(channel_, {request.path, request.params});
    if (!content.ok()) {
      Refuse(response, CodeOf(content.status()), MessageOf(content.status()));
      return;
    }
    response.status = 200;
    response.set_content(content->body, std::string(content->type));
  }

  Address address_;
  CoordinatorChannel& channel_;
  Gate& gate_;
  const Health health_;
  std::list<Connection> clients_;  // Oldest first.
  // A probe must get its answer when descriptors are short.
  Acceptor acceptor_{{.both_families = false, .spare_descriptors = false}};
};

}  // namespace

absl::StatusOr<std::unique_ptr<WebServer>> WebServer::Start(
    Address address, CoordinatorChannel& channel, Gate& gate, Health health) {
  auto site = std::make_unique<Site>(std::move(address), channel, gate,
                                     std::move(health));
  RETURN_IF_ERROR(site->Listen());
  return site;
}

}  // namespace unstick::web
