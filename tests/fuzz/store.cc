// A byte that says how the rest is delivered, and then what a client sends to
// the rendezvous store.
#include <netinet/in.h>
#include <sys/socket.h>

#include "bridge/engines/stock/store_server.h"
#include "tests/fuzz/target.h"

namespace unstick::fuzz::store {
namespace {

constexpr uint8_t kOverSocket = 0;

std::map<std::string, std::string> Published() { return {{"/id", "the id"}}; }

std::string Key(const std::string& key) {
  return Pack(uint64_t{key.size()}) + key;
}
std::string Hello() { return Pack(uint8_t{0}, uint32_t{0x3C85F7CE}); }
std::string Get(const std::string& key) { return Pack(uint8_t{3}) + Key(key); }
std::string Add(const std::string& key, int64_t step) {
  return Pack(uint8_t{4}) + Key(key) + Pack(step);
}

std::vector<std::string> Seeds() {
  std::string counters;
  for (char name = 'a'; name < 'a' + 16; ++name)
    counters += Add({name}, INT64_MAX);
  std::string lists = Add("/n", -2) + Get("/n");
  for (const uint8_t query : {5, 6, 10}) {
    lists += Pack(query, uint64_t{2}) + Key("/id") + Key("/n");
  }
  std::vector<std::string> seeds;
  for (const std::string& requests :
       {Pack(uint8_t{13}, uint32_t{7}) + Get("/id"), counters, lists}) {
    for (const uint8_t delivery : {kOverSocket, uint8_t{3}}) {
      seeds.push_back(Pack(delivery) + Hello() + requests);
    }
  }
  return seeds;
}

struct Outcome {
  std::string answers;
  absl::Status status;
};

Outcome Feed(std::string_view bytes, size_t at_once, Store& store) {
  StoreSession session;
  Outcome outcome;
  for (Input input(bytes); !input.rest().empty() && outcome.status.ok();) {
    const auto answer = session.Take(input.Bytes(at_once), store);
    outcome.status = answer.status();
    if (!IsRefused(answer)) outcome.answers += *answer;
  }
  return outcome;
}

// All that the server sends before it closes the connection.
std::string Exchange(const StoreServer& server, std::string_view bytes) {
  const Descriptor peer(socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address = {
      AF_INET, htons(server.port()), {htonl(INADDR_LOOPBACK)}, {}};
  REQUIRE(connect(peer.get(), reinterpret_cast<const sockaddr*>(&address),
                  sizeof(address)) == 0);
  send(peer.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  shutdown(peer.get(), SHUT_WR);
  std::string answers;
  char part[4096];
  for (ssize_t size = 0; (size = TEMP_FAILURE_RETRY(
                              recv(peer.get(), part, sizeof(part), 0))) > 0;) {
    answers.append(part, size);
  }
  // Leaves no port waiting.
  const linger abort = {1, 0};
  setsockopt(peer.get(), SOL_SOCKET, SO_LINGER, &abort, sizeof(abort));
  return answers;
}

bool Run(std::string_view bytes) {
  Input input(bytes);
  const uint8_t delivery = input.Take();
  const std::string worker = Hello() + Get("/id");

  // How the bytes are cut up makes no difference.
  Store whole = {Published()};
  Store cut = {Published()};
  const Outcome at_once = Feed(input.rest(), input.rest().size(), whole);
  const Outcome in_parts = Feed(input.rest(), delivery + 1, cut);
  REQUIRE(at_once.status.code() == in_parts.status.code());
  REQUIRE(!at_once.status.ok() || at_once.answers == in_parts.answers);
  REQUIRE(whole.counters == cut.counters && whole.counters.size() <= 16);
  // Nothing keeps the next worker from the id.
  REQUIRE(Feed(worker, worker.size(), whole).answers == Key("the id"));

  if (delivery == kOverSocket) {
    const auto server = StoreServer::Start("127.0.0.1", Published(), 1);
    REQUIRE(server.ok());
    const std::string answers = Exchange(**server, input.rest());
    REQUIRE(in_parts.answers.starts_with(answers));
    REQUIRE(!in_parts.status.ok() || answers == in_parts.answers);
    REQUIRE(Exchange(**server, worker) == Key("the id"));
  }
  return at_once.status.ok();
}

const bool registered = Register({"store", Seeds, Run});

}  // namespace
}  // namespace unstick::fuzz::store
