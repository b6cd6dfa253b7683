// A connection to a sidecar: the control calls, and what Publisher and
// Subscriber are built on. Thread-safe.
#ifndef UNSTICK_CLIENTS_CPP_CONNECTION_H_
#define UNSTICK_CLIENTS_CPP_CONNECTION_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/credentials.h"
#include "clients/cpp/mapped_buffer.h"
#include "unstick/v1/control.pb.h"
#include "unstick/v1/stats.pb.h"
#include "unstick/v1/weights.pb.h"

namespace unstick {

// Prints "unstick: warning: ..." to standard error.
void PrintWarning(const std::string& message);

struct ConnectOptions {
  // HOST:PORT or unix:PATH. Empty: UNSTICK_ADDRESS, else the default socket.
  std::string address = {};
  // Unspecified: share memory if possible, else warn and stream.
  v1::Transport transport = v1::TRANSPORT_UNSPECIFIED;
  double connect_timeout = 3;  // Seconds, like all times here.
  double timeout = 120;        // For each later wait.
  std::function<void(const std::string&)> on_warning = PrintWarning;
  Credentials credentials = {};
};

// One stream of WeightService. After an error it is of no further use.
template <typename Request, typename Response>
class Session {
 public:
  virtual ~Session() = default;
  virtual absl::Status Send(const Request& request, double timeout) = 0;
  virtual absl::StatusOr<Response> Receive(double timeout) = 0;
  // For any thread, after the first Send. It never waits, and drops the request
  // if another is on its way or the stream has ended.
  virtual void Post(const Request& request) = 0;
};
using PublishStream = Session<v1::PublishRequest, v1::PublishResponse>;
using SubscribeStream = Session<v1::SubscribeRequest, v1::SubscribeResponse>;

// How much longer than a deadline a client waits for the sidecar to report it.
inline constexpr double kGraceSeconds = 3;

// What tells `version` from others of its number, such as those of a server
// that has started again without its state.
v1::VersionIdentity IdentityOf(const v1::Version& version);

class Connection {
 public:
  // kUnavailable if no sidecar answers, and kUnauthenticated for a bad token.
  static absl::StatusOr<std::unique_ptr<Connection>> Open(
      const ConnectOptions& options);
  // The same, but goes on to the sidecar of the GPU with this UUID if it has
  // one, and from a coordinator alone to a sidecar on this host.
  static absl::StatusOr<std::unique_ptr<Connection>> OpenNear(
      ConnectOptions options, const std::string& gpu);
  ~Connection();

  const v1::Sidecar& sidecar() const;
  // As GetSidecarResponse.health_problem, when the connection was opened.
  const std::string& health_problem() const;

  // An empty run is "default", except that for GetStatus it means all runs.
  absl::StatusOr<v1::GetStatusResponse> GetStatus(const std::string& run = "");
  absl::StatusOr<v1::GetRunResponse> GetRun(const std::string& run);

  // Oldest first: the newest `last` versions, or all if that is 0.
  absl::StatusOr<std::vector<v1::Version>> ListVersions(const std::string& run,
                                                        uint64_t last = 0);

  // Calls `on_version` until it returns false, with the versions above `after`,
  // or else from the current one on. `timeout` limits the whole watch. If
  // `identity` shows that `after` is not the run's, `after` is ignored.
  absl::Status WatchVersions(
      const std::string& run, std::optional<uint64_t> after,
      std::optional<double> timeout,
      const std::function<bool(const v1::Version&)>& on_version,
      const v1::VersionIdentity& identity = {});

  // As the calls of ControlService, within the connection's timeout.
  absl::StatusOr<std::vector<v1::RunSummary>> ListRuns();
  absl::StatusOr<v1::RunSummary> DeleteRun(const std::string& run);
  absl::StatusOr<v1::PinVersionResponse> Pin(const v1::VersionName& version);
  absl::StatusOr<v1::Version> Unpin(const v1::VersionName& version);
  absl::StatusOr<v1::RollBackResponse> RollBack(const v1::VersionName& version);

  // Has the sidecar hand its GPU memory back, or take it again.
  absl::StatusOr<v1::Sidecar> ReleaseDevice();
  absl::StatusOr<v1::Sidecar> ReclaimDevice();

  // As the calls of ControlService, within the connection's timeout.
  absl::StatusOr<v1::EngineStatus> AddEngine(const v1::EngineSpec& spec);
  absl::StatusOr<v1::EngineStatus> RemoveEngine(const std::string& name);
  absl::StatusOr<std::vector<v1::EngineStatus>> AwaitEngines(
      const std::string& run, uint64_t version = 0,
      const v1::VersionIdentity& identity = {});

  // As the calls of StatsService. For GetAlarms an empty run means all runs.
  absl::StatusOr<v1::GetStatsResponse> GetStats(
      const v1::GetStatsRequest& request);
  absl::StatusOr<v1::GetAlarmsResponse> GetAlarms(const std::string& run = "");
  absl::StatusOr<v1::ReportMismatchResponse> ReportMismatch(
      const v1::ReportMismatchRequest& request);

  // For Publisher and Subscriber. Streams must not outlive the connection.
  absl::StatusOr<v1::Transport> ChooseTransport();
  // Whether tensors that have moved to another GPU are better served elsewhere.
  bool ShouldMove(const std::string& from_gpu, const std::string& to_gpu);
  // Warns unless the tensors on that GPU can share its memory with the sidecar.
  void WarnOfDetour(const std::string& gpu, v1::Transport transport) const;
  absl::StatusOr<MappedBuffer> Map(const v1::SharedBuffer& buffer,
                                   bool writable, int ordinal);
  std::unique_ptr<PublishStream> StartPublish();
  std::unique_ptr<SubscribeStream> StartSubscribe();

 private:
  struct State;
  Connection();
  // Empty if this sidecar is the best.
  absl::StatusOr<std::string> BetterAddress(const std::string& gpu);

  std::unique_ptr<State> state_;
};

}  // namespace unstick

#endif  // UNSTICK_CLIENTS_CPP_CONNECTION_H_
