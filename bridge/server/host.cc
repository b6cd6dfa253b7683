#include "bridge/server/host.h"

#include <absl/strings/str_split.h>
#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "base/file.h"
#include "base/process.h"
#include "base/text.h"
#include "base/wait.h"
#include "gpu/gpu.h"

namespace unstick {
namespace {

constexpr double kFirstPause = 0.25;
constexpr double kLongestPause = 30;
constexpr double kStopSeconds = 10;
// A sidecar first gets its current versions onto the disk.
constexpr double kStopSecondsWithDisk = 610;

absl::StatusOr<std::vector<std::string>> DevicesOf(const std::string& list) {
  if (list != "all") return std::vector<std::string>(absl::StrSplit(list, ','));
  absl::StatusOr<int> count = gpu::CountCards();
  if (count.ok() && *count == 0) count = Refused("this process sees none");
  if (!count.ok()) {
    return absl::Status(
        count.status().code(),
        fmt::format("--devices all needs a GPU: {}. That is the default: "
                    "without a GPU, give --devices cpu",
                    MessageOf(count.status())));
  }
  std::vector<std::string> devices(*count);
  for (int i = 0; i < *count; ++i) devices[i] = fmt::format("cuda:{}", i);
  return devices;
}

class Child {
 public:
  Child(std::string name, std::vector<std::string> arguments)
      : name_(std::move(name)), arguments_(std::move(arguments)) {
    arguments_.push_back(fmt::format("--exit-with={}", getpid()));
    arguments_.emplace_back(kSupervisedFlag);
  }

  const std::vector<std::string>& addresses() const { return addresses_; }
  const std::string& page_url() const { return page_url_; }

  // Starts it when that is due. One that was never ready is not tried again.
  absl::Status Tend() {
    if (process_ == nullptr)
      return Clock::now() < due_ ? absl::OkStatus() : Start();
    ReadAddresses();
    const std::optional<std::string> outcome = process_->Outcome();
    if (!outcome) return absl::OkStatus();
    if (addresses_.empty())
      return Refused("{} {} at its start", name_, *outcome);
    pause_ = SecondsSince(due_) > kLongestPause
                 ? kFirstPause
                 : std::min(2 * pause_, kLongestPause);
    spdlog::warn("{} {}; starting it again in {} s", name_, *outcome, pause_);
    process_ = nullptr;
    due_ = After(pause_);
    return absl::OkStatus();
  }

  void AskToStop() {
    if (process_ != nullptr) process_->Signal(SIGTERM);
  }
  bool HasStopped() { return process_ == nullptr || process_->Outcome(); }

 private:
  absl::Status Start() {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0) {
      return SystemError("cannot start", name_);
    }
    output_ = Descriptor(ends[0]);
    const Descriptor theirs(ends[1]);
    due_ = Clock::now();
    ASSIGN_OR_RETURN(process_,
                     Process::Start(arguments_, theirs.get(), STDOUT_FILENO));
    return absl::OkStatus();
  }

  // It prints them all in one write.
  void ReadAddresses() {
    char text[PIPE_BUF];
    const ssize_t size = read(output_.get(), text, sizeof(text));
    if (size <= 0 || !addresses_.empty()) return;
    const std::vector<std::string> lines =
        absl::StrSplit(std::string(text, size), '\n', absl::SkipEmpty());
    for (const std::string& line : lines) {
      if (line.starts_with(kListeningOn)) {
        addresses_.push_back(line.substr(kListeningOn.size()));
        KeepPort("--listen=", addresses_.back());
      } else if (line.starts_with(kStatusPageAt)) {
        page_url_ = line.substr(kStatusPageAt.size());
        const size_t host = page_url_.find("//") + 2;
        KeepPort("--http=",
                 page_url_.substr(host, page_url_.size() - host - 1));
      }
    }
  }

  // A coordinator must come back on the port that it picked.
  void KeepPort(const std::string& flag, const std::string& address) {
    const auto any_port = std::ranges::find(
        arguments_, flag + address.substr(0, address.rfind(':')) + ":0");
    if (any_port != arguments_.end()) *any_port = flag + address;
  }

  std::string name_;
  std::vector<std::string> arguments_;
  std::unique_ptr<Process> process_;
  Descriptor output_;
  std::vector<std::string> addresses_;
  std::string page_url_;
  Clock::time_point due_ = Clock::now();
  double pause_ = kFirstPause / 2;
};

class Host final : public Service {
 public:
  Host(HostOptions options, std::vector<std::string> devices)
      : options_(std::move(options)), devices_(std::move(devices)) {
    if (!options_.server.join.empty()) {
      AddSidecars(options_.server.join);
      return;
    }
    std::vector<std::string> arguments = options_.coordinator_flags;
    arguments.insert(arguments.begin(), "coordinator");
    children_.emplace_back("the coordinator", std::move(arguments));
  }

  // The sidecars first, so that they do not miss their coordinator.
  ~Host() override {
    const Clock::time_point deadline =
        After(options_.server.weights_dir.empty() ? kStopSeconds
                                                  : kStopSecondsWithDisk);
    const auto stop = [&](std::span<Child> some) {
      for (Child& child : some) child.AskToStop();
      for (Child& child : some)
        Poll(deadline, [&] { return child.HasStopped(); });
    };
    stop(std::span(children_).subspan(options_.server.join.empty() ? 1 : 0));
    stop(children_);
  }

  absl::StatusOr<bool> Check() override {
    bool ready = true;
    for (Child& child : children_) {
      RETURN_IF_ERROR(child.Tend());
      ready &= !child.addresses().empty();
    }
    if (!ready || devices_.empty()) return ready;
    // There they need no token.
    const std::vector<std::string> offered = children_[0].addresses();
    const auto local = std::ranges::find_if(
        offered,
        [](const std::string& one) { return one.starts_with("unix:"); });
    AddSidecars(local != offered.end() ? *local : offered[0]);
    return false;
  }

  std::vector<std::string> addresses() const override {
    std::vector<std::string> all;
    for (const Child& child : children_) {
      all.insert(all.end(), child.addresses().begin(), child.addresses().end());
    }
    return all;
  }

  std::string page_url() const override { return children_[0].page_url(); }

 private:
  void AddSidecars(const std::string& coordinator) {
    for (const std::string& device : std::exchange(devices_, {})) {
      std::vector<std::string> arguments = options_.sidecar_flags;
      arguments.insert(arguments.begin(), {"serve", "--join=" + coordinator,
                                           "--device=" + device});
      // So it comes back at the same address.
      arguments.push_back(
          fmt::format("--place={}-{}", getpid(), children_.size()));
      children_.emplace_back("the sidecar on " + Quoted(device),
                             std::move(arguments));
    }
  }

  const HostOptions options_;
  std::vector<std::string> devices_;  // Those that have no child yet.
  std::vector<Child> children_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Service>> StartHost(const HostOptions& options) {
  RETURN_IF_ERROR(CheckOptions(options.server));
  RETURN_IF_ERROR(AddressesOf(options.server).status());
  ASSIGN_OR_RETURN(std::vector<std::string> devices,
                   DevicesOf(options.devices));
  return std::make_unique<Host>(options, std::move(devices));
}

}  // namespace unstick
