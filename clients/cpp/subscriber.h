// One rank of whoever computes with a run's weights. Not thread-safe.
#ifndef UNSTICK_CLIENTS_CPP_SUBSCRIBER_H_
#define UNSTICK_CLIENTS_CPP_SUBSCRIBER_H_

#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "clients/cpp/connection.h"
#include "clients/cpp/heartbeat.h"
#include "clients/cpp/tensor.h"
#include "model/definition.h"

namespace unstick {

// Whether streamed weights may come as changes from the last load.
enum class Deltas : uint8_t { kAuto, kAlways, kNever };

struct SubscriberOptions {
  ConnectOptions connect = {};
  std::string run = {};   // Empty: "default".
  std::string name = {};  // Shown by `unstick status`.
  uint32_t rank = 0;
  uint32_t world_size = 1;
  double lease = 0;  // The seconds a load may take. 0: the sidecar's setting.
  Deltas deltas = Deltas::kAuto;
};

struct LoadOptions {
  uint64_t version = 0;     // 0: the current one.
  uint64_t newer_than = 0;  // Waits until the current one is above this.
  // The longest wait for the version. Default: the connection's timeout.
  std::optional<double> timeout = {};
  // The tensors are on their way elsewhere, so neither held() nor the status
  // claims a version until Report does. The version stays leased until then.
  bool part = false;
  // IdentityOf the version that `version` or `newer_than` names. If that is not
  // the run's, the first is not found, and any is newer than the second. By
  // default a `newer_than` with the last load's number means that load's.
  std::optional<v1::VersionIdentity> identity = {};
  // With `part`: the tensors still hold the last part, so only what has changed
  // is sent.
  bool kept = false;
};

// Takes a version's weights, in no particular order.
class WeightSink {
 public:
  virtual ~WeightSink() = default;

  // If a sidecar is lost, the load starts again with this call.
  virtual absl::Status Start(const v1::Version& version,
                             std::shared_ptr<const Definition> definition) = 0;
  // Must check each piece with PieceFits. `mapping` is the one that `buffer`
  // lies in, or null if the weights are streamed.
  virtual absl::Status Copy(std::span<const Piece> pieces,
                            std::span<const std::byte> buffer,
                            const Mapping* mapping) = 0;
  // Of each slice, read back from where it was put.
  virtual absl::StatusOr<std::vector<Digest>> Digests() = 0;

 protected:
  static absl::Status PieceOutOfBounds() {
    return Internal("the sidecar sent a piece that is out of bounds");
  }
};

class Subscriber {
 public:
  static absl::StatusOr<std::unique_ptr<Subscriber>> Connect(
      SubscriberOptions options);
  // Says goodbye. One that ends in any other way is missed by `unstick doctor`.
  ~Subscriber();

  // Checks names, types and shapes, fills the tensors in place, and has their
  // digests verified. If it fails and held() is then 0, the tensors may hold a
  // mix of versions.
  absl::StatusOr<v1::Version> LoadInto(std::span<const TargetTensor> targets,
                                       const LoadOptions& options = {});

  // The same for every tensor, whole, in the manifest's order.
  absl::StatusOr<v1::Version> LoadAll(WeightSink& sink,
                                      const LoadOptions& options = {});

  // Names all the slices that it will load in parts, so that its sidecar gets
  // them at each commit, before they are asked for. It also ends the lease of
  // the parts so far. An empty layout takes it back.
  absl::Status Declare(Layout layout);

  // Says what this rank holds after loading in parts: the report's `version`,
  // or with 0 nothing whole. It is refused if a declared or `received` tensor
  // was not loaded from that version. The step and identity are filled in.
  absl::Status Report(v1::LoadReport report);

  // The version of the last load that wrote anything, if it succeeded and was
  // not a part, or the one that has been reported since; else 0.
  uint64_t held() const { return held_; }

 private:
  // All that a lost connection takes with it.
  struct Session {
    std::unique_ptr<Connection> connection;
    std::unique_ptr<SubscribeStream> stream;
    std::unique_ptr<Heartbeat> heartbeat;
    std::optional<Layout> registered;
    v1::Transport transport = v1::TRANSPORT_UNSPECIFIED;
    std::map<uint64_t, MappedBuffer> buffers;
    std::vector<Piece> pieces;
  };
  using Reply = absl::StatusOr<v1::SubscribeResponse>;

  explicit Subscriber(SubscriberOptions options)
      : options_(std::move(options)) {}

  // What one load is for: either tensors, or a sink for the whole model.
  struct Target {
    const CallerTensors* tensors = nullptr;
    WeightSink* sink = nullptr;
  };

  absl::StatusOr<v1::Version> Load(Target target, LoadOptions options);
  absl::Status Open();
  Reply Ask(const v1::SubscribeRequest& request);
  // The same, and once more on a new session if the old one was lost.
  absl::Status Tell(const v1::SubscribeRequest& request);
  absl::Status CheckParts(const v1::LoadReport& report) const;
  // `loaded` is null while they are being written.
  void NoteTensors(Target target, const LoadOptions& options,
                   const v1::Version* loaded);
  void Leave();
  Reply Attempt(Target target, const LoadOptions& options,
                v1::Version& version);
  absl::StatusOr<v1::Load> LoadMessage(Target target,
                                       const LoadOptions& options);
  absl::Status TakeBatch(v1::Batch& batch, Target target);
  absl::Status Acknowledge(Target target);
  double patience() const { return options_.connect.timeout + kGraceSeconds; }

  SubscriberOptions options_;
  std::unique_ptr<Session> session_;
  Layout declared_;
  std::string gpu_;  // Whose sidecar it looks for.
  uint64_t held_ = 0;
  v1::Version last_loaded_;
  bool ended_with_part_ = false;  // The last load that wrote, and it succeeded.
  // The ledger and digest of each tensor's last part, or empty if that failed.
  // Since the last report of a version.
  std::map<std::string, std::string> parts_;
  const pid_t owner_ = getpid();
};

}  // namespace unstick

#endif  // UNSTICK_CLIENTS_CPP_SUBSCRIBER_H_
