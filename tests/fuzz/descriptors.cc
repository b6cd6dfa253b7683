// A script of what a sidecar and its clients do around the descriptor socket.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "base/text.h"
#include "base/unix_socket.h"
#include "bridge/sidecar/buffer_server.h"
#include "bridge/sidecar/master_file.h"
#include "tests/fuzz/target.h"

namespace unstick::fuzz::descriptors {
namespace {

enum Action : uint8_t {
  kOffer,
  kExpect,
  kWithdraw,
  kStall,
  kSend,
  kRead,
  kActions
};
enum Text : uint8_t {
  kTicket,
  kTicketAndMore,
  kCutTicket,
  kOldTicket,
  kId,
  kNoise,
  kTexts
};
enum Kind : uint8_t { kMemfd, kPipe, kFolder, kSocket, kKinds };

constexpr char kSidecarId[] = "the sidecar";

Descriptor MakeFile(Input& input) {
  int ends[2] = {};
  switch (input.Take() % kKinds) {
    case kPipe:
      REQUIRE(pipe(ends) == 0);
      close(ends[1]);
      return Descriptor(ends[0]);
    case kFolder:
      return Descriptor(open(".", O_PATH));
    case kSocket:
      return Descriptor(socket(AF_UNIX, SOCK_STREAM, 0));
    default:
      Descriptor file(memfd_create("fuzz", MFD_ALLOW_SEALING));
      REQUIRE(ftruncate(file.get(), input.Take<uint16_t>()) == 0);
      REQUIRE(fcntl(file.get(), F_ADD_SEALS, input.Take() % 32) == 0);
      return file;
  }
}

// Not valid descriptors are all the same.
std::pair<dev_t, ino_t> Identity(const Descriptor& file) {
  struct stat info = {};
  fstat(file.get(), &info);
  return {info.st_dev, info.st_ino};
}

// Unlike SendPacket, it attaches any number.
void SendWith(int peer, std::string text,
              const std::vector<Descriptor>& files) {
  iovec data = {text.data(), text.size()};
  alignas(cmsghdr) char control[CMSG_SPACE(4 * sizeof(int))] = {};
  msghdr message = {};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  message.msg_control = control;
  message.msg_controllen = CMSG_SPACE(files.size() * sizeof(int));
  auto* header = reinterpret_cast<cmsghdr*>(control);
  *header = {CMSG_LEN(files.size() * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  for (size_t i = 0; i < files.size(); ++i) {
    const int fd = files[i].get();
    std::memcpy(CMSG_DATA(header) + i * sizeof(int), &fd, sizeof(int));
  }
  REQUIRE(TEMP_FAILURE_RETRY(sendmsg(peer, &message, MSG_NOSIGNAL)) >= 0);
}

std::vector<Descriptor> Listeners(const std::string& name) {
  std::vector<Descriptor> listeners;
  listeners.push_back(ListenForPackets(name).value());
  return listeners;
}

// A server, and what it should hold.
class Scene {
 public:
  // Whether a client's file was read.
  bool Play(Input& input) {
    for (int count = 0; count < 24 && !input.rest().empty(); ++count) {
      const uint8_t action = input.Take() % kActions;
      Entry& entry = entries_[input.Take() % std::size(entries_)];
      if (action == kOffer) {
        entry.file = MakeFile(input);
        entry.ticket = server_.Offer(Descriptor(dup(entry.file.get())));
      } else if (action == kExpect) {
        entry = {server_.Expect()};
      } else if (action == kWithdraw && entry.ticket != nullptr) {
        withdrawn_ = *std::exchange(entry, {}).ticket;
      } else if (action == kStall) {
        stalled_.push_back(ConnectForPackets(name_).value());
        if (input.Take() % 2 == 0) stalled_.pop_back();
      } else if (action == kSend) {
        Send(entry, input);
      } else if (action == kRead && entry.ticket != nullptr) {
        Read(entry, input);
      }
    }
    return read_;
  }

 private:
  struct Entry {
    BufferServer::Ticket ticket;
    Descriptor file = {};
  };

  std::string TextFor(const std::string& ticket, Input& input) const {
    switch (input.Take() % kTexts) {
      case kTicket:
        return ticket;
      case kTicketAndMore:
        return ticket + std::string(input.Take() + 1, '\0');
      case kCutTicket:
        return ticket.substr(0, input.Take() % ticket.size());
      case kOldTicket:
        return withdrawn_;
      case kId:
        return kSidecarId;
      default:
        return std::string(input.Bytes(input.Take()));
    }
  }

  // Only a live ticket gets a descriptor, and only its own.
  void Send(Entry& entry, Input& input) {
    const std::string text =
        TextFor(entry.ticket ? *entry.ticket : "none", input);
    std::vector<Descriptor> files(input.Take() % 4);
    for (Descriptor& file : files) file = MakeFile(input);
    const Descriptor peer = ConnectForPackets(name_).value();
    SendWith(peer.get(), text, files);
    const Packet answer = ReceivePacket(peer.get()).value();
    const bool live = entry.ticket != nullptr && text == *entry.ticket;
    REQUIRE(answer.text ==
            (live || text == kSidecarId ? "ok" : "unknown ticket"));
    REQUIRE(live ? Identity(answer.attached) == Identity(entry.file)
                 : !answer.attached.valid());
    if (live && !entry.file.valid() && !files.empty())
      entry.file = std::move(files[0]);
  }

  // A file that is accepted can be read, whatever its owner does next.
  void Read(Entry& entry, Input& input) {
    const Descriptor own = std::move(entry.file);
    const BufferServer::SharedDescriptor collected =
        server_.Collect(entry.ticket);
    const Descriptor& file = *collected;
    REQUIRE(Identity(file) == Identity(own));
    std::vector<uint64_t> offsets(input.Take() % 3);
    for (uint64_t& offset : offsets) offset = input.Take<uint64_t>();
    std::vector<StreamEntry> shards(input.Take() % 3);
    for (StreamEntry& shard : shards)
      shard = {0, input.Take<uint64_t>() >> 16, 4};
    const auto mapped = MasterFile::Map(file, offsets, shards);
    if (IsRefused(mapped)) return;
    REQUIRE(ftruncate(own.get(), 0) != 0);
    for (size_t i = 0; i < shards.size(); ++i) {
      const std::span bytes(mapped->ShardAt(i), shards[i].end());
      if (bytes.empty()) continue;
      REQUIRE(bytes.front() == std::byte{0} && bytes.back() == std::byte{0});
      read_ = true;
    }
  }

  const std::string name_ = "@unstick-fuzz-" + RandomId();
  BufferServer server_{kSidecarId, Listeners(name_), [](std::string_view, int) {
                         return Packet{"unknown ticket", Descriptor()};
                       }};
  Entry entries_[3];
  std::string withdrawn_;
  std::vector<Descriptor> stalled_;
  bool read_ = false;
};

std::vector<std::string> Seeds() {
  const std::string memfd =
      Pack(kMemfd, uint16_t{9000}, uint8_t{F_SEAL_SHRINK});
  const uint8_t none = 0;
  const uint8_t one = 1;
  const std::string hand_over =
      Pack(kExpect, none, kSend, none, kTicket, one) + memfd +
      Pack(kRead, none, one, uint64_t{1000}, one, uint64_t{2000} << 16);
  const std::string offer =
      Pack(kOffer, one) + memfd + Pack(kSend, one, kTicket, none);
  return {
      hand_over, offer + hand_over,
      Pack(kStall, none, one) + offer +
          Pack(kWithdraw, one, kSend, one, kOldTicket, none) + hand_over,
      Pack(kSend, one, kId, uint8_t{3}, kPipe, kFolder, kSocket) + hand_over};
}

ptrdiff_t OpenDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"),
                       {});
}

bool Run(std::string_view bytes) {
  Input input(bytes);
  const ptrdiff_t before = OpenDescriptors();
  const bool read = Scene().Play(input);
  REQUIRE(OpenDescriptors() == before);
  return read;
}

const bool registered = Register({"descriptors", Seeds, Run});

}  // namespace
}  // namespace unstick::fuzz::descriptors
