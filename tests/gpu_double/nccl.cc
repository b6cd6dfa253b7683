// The double of NCCL: Unix sockets in the double's folder, which reach across
// network namespaces. A send waits for its receive, as a large one really does,
// and only the calls of one group go on at the same time.
//
// A blocking communicator stands for an engine's. Its buffers are in host
// memory, its calls return when they are done, and it is on no GPU unless
// $GPU_DOUBLE_ENGINE_GPU names one.
#include <nccl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "gpu/nccl.h"
#include "tests/gpu_double/double.h"

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names.
struct ncclComm {
  CUdevice ordinal = 0;
  int rank = 0;
  // For each peer: for what goes up to a higher rank, and what goes down.
  std::vector<std::array<int, 2>> sockets = {};
  std::atomic<ncclResult_t> state = ncclInProgress;
  std::function<void()> to_enqueue = {};  // Once the caller has polled.
  int polls = 0;
  bool blocking = false;
  std::set<int> near = {};  // The peers on its host.
  std::set<std::pair<int, bool>> connected = {};
};

namespace unstick::gpu_double {
namespace {

// The product's own declarations, against nccl.h.
using Ours = gpu::Nccl;
constexpr ncclConfig_t kTheirConfig = NCCL_CONFIG_INITIALIZER;
static_assert(Ours::kSuccess == ncclSuccess &&
              Ours::kInProgress == ncclInProgress);
static_assert(Ours::kUint8 == ncclUint8 &&
              Ours::kOldest == NCCL_VERSION(2, 14, 0));
static_assert(Ours::kSum == ncclSum && Ours::TypeOf(Dtype::kInt8) == ncclInt8 &&
              Ours::TypeOf(Dtype::kInt32) == ncclInt32 &&
              Ours::TypeOf(Dtype::kInt64) == ncclInt64 &&
              Ours::TypeOf(Dtype::kFloat16) == ncclFloat16 &&
              Ours::TypeOf(Dtype::kFloat32) == ncclFloat32 &&
              Ours::TypeOf(Dtype::kFloat64) == ncclFloat64 &&
              Ours::TypeOf(Dtype::kBfloat16) == ncclBfloat16);
static_assert(sizeof(Ours::Result) == sizeof(ncclResult_t));
static_assert(sizeof(Ours::UniqueId) == sizeof(ncclUniqueId));
static_assert(Ours::Config().magic == kTheirConfig.magic);
static_assert(offsetof(Ours::Config, magic) == offsetof(ncclConfig_t, magic));
static_assert(offsetof(Ours::Config, version) ==
              offsetof(ncclConfig_t, version));
static_assert(offsetof(Ours::Config, blocking) ==
              offsetof(ncclConfig_t, blocking));

std::atomic<const char*> last_error = "";

struct Greeting {
  int rank;
  int gpu;
  char host[64];
  int ranks;
  int version;
  int way = 0;
};

// As NCCL writes its log. `level` is "INFO" or "WARN".
void Log(std::string_view level, const std::string& text) {
  const char* asked = std::getenv("NCCL_DEBUG");
  if (asked == nullptr || (asked != level && std::strcmp(asked, "INFO") != 0))
    return;
  const char* path = std::getenv("NCCL_DEBUG_FILE");
  static FILE* const file = path != nullptr ? std::fopen(path, "w") : stdout;
  std::fprintf(file, "host:%d:%d [0] NCCL %s %s\n", getpid(), gettid(),
               std::string(level).c_str(), text.c_str());
  std::fflush(file);
}

void LogNetwork() {
  const char* device = std::getenv("GPU_DOUBLE_INFINIBAND");
  Log("INFO", device != nullptr ? std::string("NET/IB : Using [0]") + device +
                                      "/IB ; OOB eth0:192.0.2.1<0>"
                                : "NET/IB : No device found.");
  Log("INFO", device != nullptr ? "Using network IB" : "Using network Socket");
}

// Like NCCL, it takes buffers only at the first transfer: for each channel of a
// peer on this host, and once for all other hosts.
bool ConnectLazily(ncclComm_t comm, int peer, bool sending) {
  const bool is_near = comm->near.contains(peer);
  if (!comm->connected.emplace(is_near ? peer : -1, sending).second)
    return true;
  return Charge(PhysicalGpu(comm->ordinal),
                int64_t{NumberIn("NCCL_MAX_NCHANNELS", 32)} *
                    (is_near ? 6 : 2) * kMebibyte);
}

Greeting GreetingOf(ncclComm_t comm, int gpu) {
  Greeting mine = {
      comm->rank, gpu, {}, static_cast<int>(comm->sockets.size()), 0};
  ncclGetVersion(&mine.version);
  if (const char* host = std::getenv("NCCL_HOSTID")) {
    std::snprintf(mine.host, sizeof(mine.host), "%s", host);
  }
  return mine;
}

int Socket(const ncclUniqueId& id, int rank, decltype(&connect) call) {
  sockaddr_un address = {AF_UNIX, {}};
  std::snprintf(address.sun_path, sizeof(address.sun_path), "%.90s-%d",
                id.internal, rank);
  const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  while (call(fd, reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0)
    usleep(2000);
  return fd;
}

void Meet(ncclComm_t comm, ncclUniqueId id, Greeting mine) {
  const int listener = Socket(id, comm->rank, bind);
  listen(listener, SOMAXCONN);
  ncclResult_t result = ncclSuccess;
  for (int i = 0; i / 2 + 1 < std::ssize(comm->sockets); ++i) {
    const bool calls = i / 2 < comm->rank;
    const int fd =
        calls ? Socket(id, i / 2, connect) : accept(listener, nullptr, nullptr);
    mine.way = i % 2;
    Greeting theirs = {};
    if (send(fd, &mine, sizeof(mine), MSG_NOSIGNAL) < 0 ||
        recv(fd, &theirs, sizeof(theirs), MSG_WAITALL) <= 0) {
      result = ncclRemoteError;
    } else if (theirs.version != mine.version) {
      last_error = "Mismatched NCCL version detected";
      result = ncclInvalidUsage;
    } else if (theirs.gpu == mine.gpu &&
               std::strcmp(theirs.host, mine.host) == 0) {
      last_error = "Duplicate GPU detected";
      result = ncclInvalidUsage;
    }
    if (std::strcmp(theirs.host, mine.host) == 0)
      comm->near.insert(theirs.rank);
    int& socket =
        comm->sockets.at(theirs.rank).at(calls ? mine.way : theirs.way);
    Require(result != ncclSuccess || (theirs.ranks == mine.ranks && socket < 0),
            "ranks differ, and agree on their number");
    socket = fd;
  }
  close(listener);
  if (result == ncclInvalidUsage) Log("WARN", last_error.load());
  comm->state = result;
}

// What both ends of an exchange must agree on.
struct Signature {
  enum Call : uint8_t { kSend, kBroadcast, kAllReduce } call;
  ncclDataType_t type;
  size_t count;

  size_t bytes() const {
    constexpr size_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    Require(type >= 0 && type < std::ssize(kSizes), "a type of the double");
    return count * kSizes[type];
  }
  bool operator==(const Signature&) const = default;
};

std::byte* Reach(ncclComm_t comm, const void* address, size_t size,
                 bool write) {
  if (!comm->blocking) return Translate(comm->ordinal, address, size, write);
  return static_cast<std::byte*>(const_cast<void*>(address));
}

// The receiver first says what it expects. Neither side ever blocks.
struct Exchange {
  bool operator()() {
    if (fault.hang) return false;
    const size_t size = signature.bytes();
    std::byte* data =
        scratch != nullptr ? scratch : Reach(comm, address, size, !sending);
    if (!Move(reinterpret_cast<std::byte*>(&expected), sizeof(expected),
              !sending, header_done)) {
      return false;
    }
    Require(expected == signature,
            "ranks make the same calls in order, with one type and count");
    if (!Move(data, size, sending, data_done)) return false;
    if (fault.corrupt && !sending) data[size - 1] ^= std::byte{1};
    return true;
  }

  bool Move(std::byte* bytes, size_t total, bool out, size_t& done) const {
    while (done < total) {
      const int fd = comm->sockets.at(peer)[sending == (peer < comm->rank)];
      constexpr int kFlags = MSG_DONTWAIT | MSG_NOSIGNAL;
      const ssize_t moved = out ? send(fd, bytes + done, total - done, kFlags)
                                : recv(fd, bytes + done, total - done, kFlags);
      if (moved == 0 || (moved < 0 && errno != EAGAIN))
        comm->state = ncclRemoteError;
      if (moved <= 0) return false;
      done += moved;
    }
    return true;
  }

  ncclComm_t comm;
  int peer;
  const void* address;
  Signature signature;
  bool sending;
  Fault fault;
  std::byte* scratch = nullptr;  // In host memory, in the place of `address`.
  Signature expected = signature;
  size_t header_done = 0;
  size_t data_done = 0;
};

using Steps = std::deque<Work>;

bool Advance(Steps& steps) {
  while (!steps.empty() && steps.front()()) steps.pop_front();
  return steps.empty();
}

struct Group {
  ncclComm_t comm = nullptr;
  CUstream stream = nullptr;
  std::map<std::pair<int, bool>, Steps> by_peer_and_way;
};
thread_local std::optional<Group> open_group;

ncclResult_t Post(const char* call, ncclComm_t comm, CUstream stream,
                  const std::function<Steps(Fault)>& plan) {
  const auto lock = Lock();
  const Fault fault = FaultOf(call);
  if (fault.error != 0) return static_cast<ncclResult_t>(fault.error);
  Require(comm->state != ncclInProgress,
          "wait until the last call is no longer in progress");
  if (comm->state != ncclSuccess) return comm->state;
  Require(!open_group, "the double groups only sends and receives");
  Work work = [steps = plan(fault)]() mutable { return Advance(steps); };
  if (comm->blocking) {
    while (!work() && comm->state == ncclSuccess) usleep(100);
    return comm->state;
  }
  Require(CurrentOrdinal() == comm->ordinal, "stay on the communicator's GPU");
  comm->to_enqueue = [=] { Enqueue(stream, work); };
  comm->polls = 0;
  return comm->state = ncclInProgress;
}

ncclResult_t PostPair(const char* call, const void* address, size_t count,
                      ncclDataType_t type, int peer, ncclComm_t comm,
                      CUstream stream) {
  Require(type == ncclUint8 && peer != comm->rank,
          "exchange bytes with another rank");
  const bool sending = std::strcmp(call, "ncclSend") == 0;
  const Signature signature = {Signature::kSend, type, count};
  Require(open_group.has_value(), "the double sends and receives in groups");
  Group& group = *open_group;  // NOLINT(bugprone-unchecked-optional-access)
  Require(
      group.comm == nullptr || (group.comm == comm && group.stream == stream),
      "a group has one communicator and one stream");
  group.comm = comm;
  group.stream = stream;
  const auto lock = Lock();
  const Fault fault = FaultOf(call);
  if (fault.error != 0) return static_cast<ncclResult_t>(fault.error);
  if (!ConnectLazily(comm, peer, sending)) return ncclUnhandledCudaError;
  group.by_peer_and_way[{peer, sending}].emplace_back(
      Exchange{comm, peer, address, signature, sending, fault});
  return ncclSuccess;
}

// Each rank sends its one number to every other.
Steps SumOfAll(const void* from, void* to, ncclComm_t comm, Fault fault) {
  const Signature signature = {Signature::kAllReduce, ncclFloat32, 1};
  const auto terms = std::make_shared<std::vector<float>>(comm->sockets.size());
  Steps steps;
  for (int sender = 0; sender < std::ssize(*terms); ++sender) {
    for (int receiver = 0; receiver < std::ssize(*terms); ++receiver) {
      if (sender == receiver) continue;
      if (sender == comm->rank) {
        steps.emplace_back(
            Exchange{comm, receiver, from, signature, true, fault});
      } else if (receiver == comm->rank) {
        steps.emplace_back(
            Exchange{comm, sender, nullptr, signature, false, fault,
                     reinterpret_cast<std::byte*>(&(*terms)[sender])});
      }
    }
  }
  steps.emplace_back([=] {
    float sum = 0;
    std::memcpy(&sum, Reach(comm, from, sizeof(sum), false), sizeof(sum));
    for (float term : *terms) sum += term;
    std::memcpy(Reach(comm, to, sizeof(sum), true), &sum, sizeof(sum));
    return true;
  });
  return steps;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NumberIn("GPU_DOUBLE_NCCL_VERSION", NCCL_VERSION_CODE);
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/) {
  return "an error of the double";
}
const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  *uniqueId = {};
  std::snprintf(uniqueId->internal, sizeof(uniqueId->internal), "%s/%d",
                Folder().c_str(), getpid());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks,
                                    ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  const auto lock = Lock();
  const Fault fault = FaultOf("ncclCommInitRankConfig");
  if (fault.error != 0) return static_cast<ncclResult_t>(fault.error);
  Require(config->magic == kTheirConfig.magic && config->blocking == 0 &&
              rank < nranks,
          "the double has only non-blocking communicators");
  LogNetwork();
  if (!Charge(PhysicalGpu(CurrentOrdinal()), 32 * kMebibyte))
    return ncclUnhandledCudaError;
  *comm = new ncclComm{CurrentOrdinal(), rank,
                       std::vector(nranks, std::array{-1, -1})};
  const Greeting mine = GreetingOf(*comm, PhysicalGpu(CurrentOrdinal()));
  if (!fault.hang) std::thread(Meet, *comm, commId, mine).detach();
  return ncclInProgress;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId,
                              int rank) {
  Require(rank >= 0 && rank < nranks, "a rank of the communicator");
  *comm = new ncclComm{0, rank, std::vector(nranks, std::array{-1, -1})};
  (*comm)->blocking = true;
  Meet(*comm, commId,
       GreetingOf(*comm, NumberIn("GPU_DOUBLE_ENGINE_GPU", -1 - rank)));
  return (*comm)->state;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  for (const Fault fault = FaultOf("ncclCommAbort"); fault.hang;) pause();
  if (!comm->blocking) return ncclSuccess;  // Its process is about to end.
  for (const auto& both : comm->sockets) {
    for (int fd : both) close(fd);
  }
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommAbort(comm); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  const auto lock = Lock();
  if (comm->to_enqueue && ++comm->polls > 1) {
    std::exchange(comm->to_enqueue, nullptr)();
    comm->state = ncclSuccess;
  }
  *asyncError = comm->state;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  Require(!open_group, "the double nests no groups");
  open_group.emplace();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  Require(open_group.has_value(), "start a group before ending it");
  Group group = std::exchange(open_group, std::nullopt).value_or(Group());
  if (group.comm == nullptr) return ncclSuccess;
  return Post("ncclGroupEnd", group.comm, group.stream, [&](Fault) {
    return Steps{[all = group.by_peer_and_way]() mutable {
      bool done = true;
      for (auto& [way, steps] : all) done &= Advance(steps);
      return done;
    }};
  });
}

ncclResult_t ncclSend(const void* sendbuff, size_t count,
                      ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return PostPair("ncclSend", sendbuff, count, datatype, peer, comm, stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype,
                      int peer, ncclComm_t comm, cudaStream_t stream) {
  return PostPair("ncclRecv", recvbuff, count, datatype, peer, comm, stream);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  const bool sending = root == comm->rank;
  Require(!sending || sendbuff == recvbuff, "the double broadcasts in place");
  const Signature signature = {Signature::kBroadcast, datatype, count};
  return Post("ncclBroadcast", comm, stream, [&](Fault fault) {
    Steps steps;
    if (count == 0) return steps;
    if (sending && fault.corrupt) {
      steps.emplace_back([=] {
        *Reach(comm, recvbuff, 1, true) ^= std::byte{1};
        return true;
      });
    }
    for (int peer = 0; peer < std::ssize(comm->sockets); ++peer) {
      if (sending ? peer == root : peer != root) continue;
      steps.emplace_back(
          Exchange{comm, peer, recvbuff, signature, sending, fault});
    }
    return steps;
  });
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  Require(count == 1 && datatype == ncclFloat32 && op == ncclSum,
          "the double sums one float32");
  return Post("ncclAllReduce", comm, stream, [&](Fault fault) {
    return SumOfAll(sendbuff, recvbuff, comm, fault);
  });
}

}  // extern "C"
}  // namespace unstick::gpu_double
// NOLINTEND(readability-identifier-naming)
