#include "bridge/server/server.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "base/mutex.h"
#include "base/release.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "bridge/access/open_files.h"
#include "bridge/device/choose_device.h"
#include "bridge/disk/disk_store.h"
#include "bridge/server/grpc_server.h"
#include "bridge/server/local_channel.h"
#include "bridge/server/remote_channel.h"
#include "bridge/server/socket_paths.h"
#include "bridge/stats/statistics.h"
#include "bridge/web/web_server.h"
#include "gpu/cost.h"

namespace unstick {
namespace {

uint64_t Or(uint64_t given, uint64_t otherwise) {
  return given > 0 ? given : otherwise;
}

class Server final : public Service {
 public:
  explicit Server(ServerOptions options) : options_(std::move(options)) {}

  absl::Status Start() {
    RETURN_IF_ERROR(CheckOptions(options_));
    ASSIGN_OR_RETURN(addresses_, AddressesOf(options_));
    ASSIGN_OR_RETURN(gate_, Gate::Open(options_.access));
    if (options_.device != kNoDevice || !options_.join.empty()) {
      ASSIGN_OR_RETURN(ChosenDevice chosen,
                       ChooseDevice(options_.device, options_.threads,
                                    options_.device_timeout));
      device_ = std::move(chosen.device);
      gpu_problem_ = std::move(chosen.gpu_problem);
    }
    RETURN_IF_ERROR(FindCoordinator());
    if (addresses_.empty()) RETURN_IF_ERROR(ChooseMemberAddresses());
    RETURN_IF_ERROR(AddOwnSocket());
    for (const Address& address : addresses_) {
      if (address.is_unix()) RETURN_IF_ERROR(paths_.Claim(address.path));
    }
    if (device_ != nullptr) RETURN_IF_ERROR(BuildSidecar());
    ASSIGN_OR_RETURN(
        grpc_, GrpcServer::Start(
                   {sidecar_.get(), coordinator_.get(), *channel_, *gate_},
                   addresses_));
    RETURN_IF_ERROR(ServeHttp());
    if (sidecar_ != nullptr) RETURN_IF_ERROR(Join());
    if (fleet_ == nullptr) return absl::OkStatus();
    return fleet_->Start(OwnAddress(), options_.nccl, options_.engines);
  }

  // The heartbeats read `sidecar_`, which comes after them.
  ~Server() override {
    web_ = nullptr;
    if (fleet_ != nullptr) fleet_->Stop();
    grpc_ = nullptr;
    if (membership_ != nullptr)
      membership_->Stop(/*in_order=*/device_->Health().ok());
  }

  absl::StatusOr<bool> Check() override {
    if (gate_->Refresh()) grpc_->RecheckSessions();
    NoteHealth(grpc_->Health());
    if (sidecar_ == nullptr) return true;
    RETURN_IF_ERROR(WithContext("the GPU has failed", device_->Health()));
    subscriptions_->YieldToTrainers();
    staging_->FreeIdle();
    store_->FreeIdle();
    loans_->FreeIdle();
    const absl::Status state = membership_->State();
    if (!absl::IsUnavailable(state)) RETURN_IF_ERROR(state);
    // Once it has been a member, it waits for the coordinator to come back.
    if (!membership_->welcome().name().empty()) return true;
    if (SecondsSince(started_) < options_.join_timeout) return false;
    return TimedOut("waited {} s to join: {}", options_.join_timeout,
                    MessageOf(state));
  }

  std::vector<std::string> addresses() const override {
    std::vector<std::string> texts;
    texts.reserve(addresses_.size());
    for (const Address& address : addresses_)
      texts.push_back(address.ToString());
    return texts;
  }

  std::string page_url() const override {
    if (web_ == nullptr) return "";
    return fmt::format("{}://{}/", options_.access.has_tls() ? "https" : "http",
                       web_->address().ToString());
  }

 private:
  void NoteHealth(const absl::Status& health) {
    const std::string problem = Printable(MessageOf(health));
    {
      const MutexLock lock(mutex_);
      if (std::exchange(problem_, problem) == problem) return;
    }
    if (coordinator_ != nullptr)
      coordinator_->cluster().NoteOwnProblem(problem);
    grpc_->ShowHealth(health.ok());
    if (health.ok()) {
      spdlog::info("it can serve again");
    } else {
      spdlog::error("it cannot serve: {}", problem);
    }
  }

  absl::Status ServeHttp() {
    ASSIGN_OR_RETURN(const auto address, HttpAddressOf(options_));
    if (!address) return absl::OkStatus();
    auto web = web::WebServer::Start(
        *address, *channel_, *gate_,
        std::bind_front(&GrpcServer::Health, grpc_.get()));
    if (!web.ok()) {
      return Unavailable(
          "{}: give the status page another address with --http, or use --http "
          "off",
          MessageOf(web.status()));
    }
    web_ = *std::move(web);
    return absl::OkStatus();
  }

  // A coordinator's own children, such as a host's sidecars, have no token, and
  // may expect TLS. Its name must outlast a restart.
  absl::Status AddOwnSocket() {
    if (coordinator_ == nullptr ||
        std::ranges::any_of(addresses_, &Address::is_unix) ||
        (!options_.access.has_tls() && !options_.access.has_tokens() &&
         Environment("UNSTICK_TLS_CA").empty())) {
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(addresses_.emplace_back(),
                     DefaultAddress(coordinator_->ledger_id().substr(0, 12)));
    return absl::OkStatus();
  }

  std::string OwnAddress() const {
    const auto local = std::ranges::find_if(addresses_, &Address::is_unix);
    return (local != addresses_.end() ? *local : addresses_[0]).ToString();
  }

  absl::Status FindCoordinator() {
    if (!options_.join.empty()) {
      ASSIGN_OR_RETURN(const Address address, ParseAddress(options_.join));
      const auto warn = [](const std::string& text) { spdlog::warn(text); };
      ASSIGN_OR_RETURN(Passport passport, Passport::For(address, {}, warn));
      channel_ = MakeRemoteChannel(address, std::move(passport));
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const std::filesystem::path state_dir,
                     StateDirOf(options_));
    ASSIGN_OR_RETURN(Ledger ledger, Ledger::Open(state_dir, options_.history));
    ASSIGN_OR_RETURN(statistics_,
                     Statistics::Open(state_dir, ledger.id(), options_.stats));
    ASSIGN_OR_RETURN(
        coordinator_,
        Coordinator::Create(std::move(ledger), *statistics_,
                            {options_.peer_timeout, options_.idle_after}));
    fleet_ = std::make_unique<Fleet>(*coordinator_);
    channel_ = MakeLocalChannel(*coordinator_, *fleet_);
    spdlog::info("state in {}", state_dir.native());
    return absl::OkStatus();
  }

  // A socket of its own. On a host without the coordinator one sidecar also
  // takes the default socket, so that clients need no address anywhere.
  absl::Status ChooseMemberAddresses() {
    const gpu::Card* card = device_->card();
    const std::string own =
        options_.place.empty() ? std::to_string(getpid()) : options_.place;
    ASSIGN_OR_RETURN(
        addresses_.emplace_back(),
        DefaultAddress(card != nullptr ? card->uuid : "cpu-" + own));
    RETURN_IF_ERROR(paths_.Claim(addresses_[0].path));
    if (Address{"", channel_->LocalIp().value_or("")}.IsLoopback())
      return absl::OkStatus();
    ASSIGN_OR_RETURN(const Address common, DefaultAddress());
    absl::StatusOr<Descriptor> lock = LockFile(common.path + ".lock");
    if (lock.ok() && paths_.Claim(common.path).ok()) {
      default_socket_lock_ = *std::move(lock);
      addresses_.push_back(common);
    }
    return absl::OkStatus();
  }

  absl::Status ListenForBuffers(const std::string& id,
                                const std::string& name) {
    std::vector<Descriptor> listeners;
    ASSIGN_OR_RETURN(listeners.emplace_back(), ListenForPackets("@" + name));
    for (const Address& address : addresses_) {
      if (!address.is_unix()) continue;
      const std::string beside =
          address.path + std::string(kBufferSocketSuffix);
      RETURN_IF_ERROR(paths_.Claim(beside));
      ASSIGN_OR_RETURN(listeners.emplace_back(), ListenForPackets(beside));
    }
    buffers_ = std::make_unique<BufferServer>(
        id, std::move(listeners), std::bind_front(&Loans::Lend, loans_.get()));
    return absl::OkStatus();
  }

  // The sidecars of all GPUs together leave half of the host's memory alone.
  uint64_t HostShare() const {
    const int sidecars =
        device_->card() != nullptr ? gpu::CountCards().value_or(1) : 1;
    return device_->Capacity(Location::kHost) / 2 / sidecars;
  }

  absl::Status BuildSidecar() {
    const bool on_gpu = device_->card() != nullptr;
    const uint64_t chunk_size =
        Or(options_.chunk_size, (on_gpu ? 32 : 8) << 20);
    const uint64_t gpu_chunk_size =
        Or(options_.chunk_size, gpu::kDefaultChunkBytes);
    const uint64_t bucket_size =
        Or(options_.bucket_size, on_gpu ? gpu::kDefaultBucketBytes : 8 << 20);
    const Location location =
        options_.hold_on_device ? device_->home() : Location::kHost;
    const uint64_t budget = Or(options_.memory_budget,
                               gpu::DefaultBudget(device_->Capacity(location)));
    spdlog::info("memory budget {}", FormatBytes(budget));

    const std::string id = RandomId();
    const std::string buffer_socket = "unstick-" + id;
    store_ = std::make_unique<WeightStore>(
        *device_, WeightStore::Settings{location, budget,
                                        std::max(kHostRingSlots * chunk_size,
                                                 on_gpu ? gpu_chunk_size : 0),
                                        Or(options_.memory_budget, HostShare()),
                                        OpenFiles::Now().MostRuns()});
    // A budget that the runs fill must still leave room for a few loads.
    staging_ = std::make_unique<Staging>(
        *device_,
        [this, least = 16 * std::max(bucket_size, chunk_size)](Location at) {
          return std::max(least, store_->SpareBytes(at));
        });
    links_ = std::make_unique<Links>(*device_, *staging_, options_.nccl);
    subscriptions_ = std::make_unique<Subscriptions>(*device_, *store_);
    loans_ = std::make_unique<Loans>(*device_, *store_, *subscriptions_);
    relay_ = std::make_unique<Relay>(
        RelayParts{*device_, *store_, *subscriptions_, *loans_, bucket_size},
        *links_);
    RETURN_IF_ERROR(ListenForBuffers(id, buffer_socket));
    if (!options_.weights_dir.empty()) {
      ASSIGN_OR_RETURN(
          disk_store_,
          DiskStore::Start(options_.weights_dir, options_.weights_kept,
                           *device_, *staging_, *store_));
    }
    membership_ = std::make_unique<Membership>(*channel_, *store_, *relay_,
                                               disk_store_.get());
    sidecar_ = std::make_unique<Sidecar>(Sidecar{
        id,
        options_.name.empty() ? Printable(HostName()) + "/" + device_->Name()
                              : options_.name,
        gpu_problem_, buffer_socket, chunk_size, gpu_chunk_size, bucket_size,
        options_.lease_seconds, options_.stores_slices, *device_, *staging_,
        *store_, *buffers_, *links_, *loans_, *subscriptions_, descriptions_,
        *membership_});
    return absl::OkStatus();
  }

  absl::Status Join() {
    const absl::StatusOr<std::string> library = links_->Library();
    const bool mig = device_->card() != nullptr && device_->card()->mig;
    if (!library.ok()) {
      // The coordinator refuses a sidecar for which one would be needed.
      if (!options_.nccl.empty() && !mig) return library.status();
      spdlog::warn("it can have no link, which other hosts need: {}",
                   MessageOf(library.status()));
    }
    v1::Hello hello;
    hello.set_release(kRelease);
    hello.set_link_problem(MessageOf(library.status()));
    hello.set_bucket_size(sidecar_->bucket_size);
    hello.set_loan_key(loans_->key());
    if (options_.maps_within_host && !mig) {
      ASSIGN_OR_RETURN(*hello.mutable_host(), HostIdentity());
    }
    v1::MemberStatus fixed;
    fixed.set_host(Printable(HostName()));
    fixed.set_link(library.value_or(""));
    for (const std::string& address : addresses()) fixed.add_addresses(address);
    membership_->Start(std::move(hello), [this, fixed] {
      v1::MemberStatus status = fixed;
      *status.mutable_sidecar() = sidecar_->Describe();
      status.set_network(links_->Network());
      status.set_bytes_sent(relay_->counts().sent);
      status.set_bytes_received(relay_->counts().received);
      if (disk_store_ != nullptr)
        status.set_disk_failure(disk_store_->Failure());
      const MutexLock lock(mutex_);
      if (coordinator_ == nullptr) status.set_health_problem(problem_);
      return status;
    });
    return absl::OkStatus();
  }

  const ServerOptions options_;
  const Clock::time_point started_ = Clock::now();
  std::vector<Address> addresses_;
  std::string gpu_problem_;
  Mutex mutex_;
  std::string problem_ ABSL_GUARDED_BY(mutex_);  // With its health.

  // In the order of their dependencies, so they end in the reverse.
  std::unique_ptr<Gate> gate_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Statistics> statistics_;
  std::unique_ptr<Coordinator> coordinator_;
  std::unique_ptr<Fleet> fleet_;
  std::unique_ptr<CoordinatorChannel> channel_;
  Descriptor default_socket_lock_;
  SocketPaths paths_;
  std::unique_ptr<WeightStore> store_;
  std::unique_ptr<Staging> staging_;
  std::unique_ptr<DiskStore> disk_store_;
  std::unique_ptr<Links> links_;
  std::unique_ptr<Subscriptions> subscriptions_;
  std::unique_ptr<Loans> loans_;
  std::unique_ptr<BufferServer> buffers_;
  std::unique_ptr<Relay> relay_;
  Descriptions descriptions_;
  std::unique_ptr<Membership> membership_;
  std::unique_ptr<Sidecar> sidecar_;
  std::unique_ptr<GrpcServer> grpc_;
  std::unique_ptr<web::WebServer> web_;
};

}  // namespace

std::string ReadyLines(const Service& service) {
  std::string lines;
  for (const std::string& address : service.addresses())
    lines += fmt::format("{}{}\n", kListeningOn, address);
  if (const std::string url = service.page_url(); !url.empty())
    lines += fmt::format("{}{}\n", kStatusPageAt, url);
  return lines;
}

absl::StatusOr<std::unique_ptr<Service>> StartServer(
    const ServerOptions& options) {
  auto server = std::make_unique<Server>(options);
  RETURN_IF_ERROR(server->Start());
  return server;
}

}  // namespace unstick
