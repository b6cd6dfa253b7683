// Times the commits of a real coordinator with many simulated sidecars.
//
// Each has its own connection, heartbeat and publishing rank, and no weights.
// One thread drives them all, to leave the processor to the coordinator.
#include <absl/flags/flag.h>
#include <absl/flags/parse.h>
#include <absl/synchronization/mutex.h>
#include <grpcpp/completion_queue.h>
#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <functional>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "base/release.h"
#include "base/text.h"
#include "base/wait.h"
#include "bench/coordinator_process.h"
#include "bench/shapes.h"
#include "figures/sample.h"
#include "proto/convert.h"
#include "proto/grpc_channel.h"
#include "unstick/v1/cluster.grpc.pb.h"
#include "unstick/v1/stats.grpc.pb.h"

ABSL_FLAG(uint32_t, sidecars, 256, "How many to simulate");
ABSL_FLAG(uint32_t, rounds, 41, "Timed steps, after the warm-up");
ABSL_FLAG(uint64_t, layers, 32, "Of Llama 2 7B's 32, with nine tensors each");
ABSL_FLAG(double, target_ms, 50, "The median commit must take less");
ABSL_FLAG(std::string, executable, UNSTICK_EXECUTABLE, "The `unstick` to time");

namespace unstick::bench {
namespace {

constexpr char kRun[] = "scale";
constexpr double kTimeoutSeconds = 60;
constexpr double kHeartbeatSeconds = 1;  // A sidecar's, by default.
constexpr uint32_t kWarmUpSteps = 3;

// The tag of every operation on the completion queue.
using Completion = std::function<void(bool ok)>;

// A stream that is always reading. It must outlive the queue's last event.
template <typename Request, typename Response>
class Stream {
 public:
  template <typename Prepare>
  explicit Stream(const Prepare& prepare) : call_(prepare(&context_)) {
    call_->StartCall(&started_);
  }

  bool broken() const { return broken_; }
  bool can_send() const { return !busy_ && !broken_; }
  bool answered() const { return answered_; }
  const Response& answer() const { return answer_; }

  void Send(const Request& request) {
    busy_ = true;
    answered_ = false;
    call_->Write(request, &written_);
  }
  void Cancel() {
    broken_ = true;
    context_.TryCancel();
  }

 private:
  void Read(bool ok) {
    broken_ |= !ok;
    if (!broken_) call_->Read(&incoming_, &read_);
  }

  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Request, Response>> call_;
  bool busy_ = true;
  bool broken_ = false;
  bool answered_ = false;
  Response incoming_;
  Response answer_;
  Completion started_ = [this](bool ok) {
    busy_ = false;
    Read(ok);
  };
  Completion written_ = [this](bool ok) {
    busy_ = false;
    broken_ |= !ok;
  };
  Completion read_ = [this](bool ok) {
    answered_ = ok;
    answer_.Swap(&incoming_);
    Read(ok);
  };
};

// What a rank would say of its shards, without having any.
class Rank {
 public:
  Rank(const Model& model, uint32_t rank, uint32_t world_size)
      : layout_(TrainerLayout(model, {world_size}, rank)), random_(rank + 1) {}

  const Layout& layout() const { return layout_; }

  void DrawSample(const v1::Assignment& assignment) {
    std::normal_distribution<float> weight(0, 0.02F);
    for (int i = 0; i < assignment.sample_every_size(); ++i) {
      const Shard& shard = layout_.shards.at(i);
      const TensorSample sample(shard.name, ElementCount(shard.shape),
                                assignment.sample_every(i));
      for (const Strip& strip : Strips(shard.shape, shard.region)) {
        sample.ForEachIn(strip, [&](uint64_t, uint64_t) {
          masters_.push_back(weight(random_));
        });
      }
    }
  }

  // After a small update, under fresh draws.
  void Report(v1::ConnectRankRequest::Report& report) {
    std::uniform_real_distribution<float> update(-1e-6F, 1e-6F);
    for (float& master : masters_) master += update(random_);
    std::vector<Tally> tallies;
    for (const Shard& shard : layout_.shards) {
      const uint64_t count = ElementCount(shard.region);
      tallies.push_back({.digest = {random_(), random_()},
                         .changed = count / 3,
                         .on_grid = count >> 16});
    }
    report.set_tallies(ToBytes(tallies));
    report.set_sample(ToBytes(masters_));
    report.set_compared(true);
    report.set_timeout_seconds(kTimeoutSeconds);
  }

 private:
  Layout layout_;
  std::mt19937_64 random_;
  std::vector<float> masters_;  // The sampled ones.
};

struct Sidecar {
  Sidecar(const Address& address, grpc::CompletionQueue& queue, Rank its_rank)
      : rank(std::move(its_rank)),
        stub(MakeChannel(address)),
        membership([&](auto* context) {
          return stub.PrepareAsyncConnectMember(context, &queue);
        }),
        connection([&](auto* context) {
          return stub.PrepareAsyncConnectRank(context, &queue);
        }) {}

  Rank rank;
  v1::ClusterService::Stub stub;
  Stream<v1::ConnectMemberRequest, v1::ConnectMemberResponse> membership;
  Stream<v1::ConnectRankRequest, v1::ConnectRankResponse> connection;
  v1::ConnectMemberRequest heartbeat;
  v1::ConnectRankRequest request;  // The next, made ahead of the timing.
};

// Of one step, in seconds.
struct Timing {
  double commit = 0;
  double step = 0;
  double coordinator_cpu = 0;
  double own_cpu = 0;
};

double OwnCpuSeconds() {
  return static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

class Simulation {
 public:
  Simulation(const CoordinatorProcess& coordinator, const Model& model,
             uint32_t count)
      : coordinator_(coordinator), stats_(MakeChannel(coordinator.address())) {
    for (uint32_t i = 0; i < count; ++i) {
      sidecars_.push_back(std::make_unique<Sidecar>(
          coordinator.address(), queue_, Rank(model, i, count)));
    }
  }

  ~Simulation() {
    for (const auto& sidecar : sidecars_) {
      sidecar->membership.Cancel();
      sidecar->connection.Cancel();
    }
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  absl::Status Join() {
    for (uint32_t i = 0; i < sidecars_.size(); ++i) {
      Sidecar& sidecar = *sidecars_[i];
      RETURN_IF_ERROR(Greet(sidecar, fmt::format("host{}/{}", i / 8, i % 8)));
      ++members_;
      sidecar.request.set_member(sidecar.heartbeat.heartbeat().sidecar().id());
      v1::Join& join = *sidecar.request.mutable_join();
      join.set_run(kRun);
      join.set_rank(i);
      join.set_world_size(sidecars_.size());
    }
    return AskAll().status();
  }

  absl::StatusOr<Timing> Step(uint64_t step) {
    const double cpu_before = coordinator_.CpuSeconds();
    for (const auto& sidecar : sidecars_) {
      sidecar->request.Clear();
      v1::Begin& begin = *sidecar->request.mutable_begin();
      begin.set_step(step);
      begin.set_timeout_seconds(kTimeoutSeconds);
      if (step == 0) *begin.mutable_layout() = ToProto(sidecar->rank.layout());
    }
    ASSIGN_OR_RETURN(const double meeting, AskAll());

    for (const auto& sidecar : sidecars_) {
      sidecar->rank.DrawSample(sidecar->connection.answer().assignment());
      sidecar->rank.Report(*sidecar->request.mutable_report());
    }
    Timing timing;
    const double own_cpu_before = OwnCpuSeconds();
    ASSIGN_OR_RETURN(timing.commit, AskAll());
    timing.own_cpu = OwnCpuSeconds() - own_cpu_before;
    timing.step = meeting + timing.commit;

    for (const auto& sidecar : sidecars_) {
      const v1::Version& version = sidecar->connection.answer().committed();
      if (version.number() != step + 1 || !version.weights_held()) {
        return Internal("step {} is not held as version {}", step, step + 1);
      }
    }
    RETURN_IF_ERROR(AwaitStatistics());
    timing.coordinator_cpu = coordinator_.CpuSeconds() - cpu_before;
    return timing;
  }

 private:
  absl::Status Greet(Sidecar& sidecar, const std::string& name) {
    v1::MemberStatus& member = *sidecar.heartbeat.mutable_heartbeat();
    member.mutable_sidecar()->set_id(RandomId());
    member.mutable_sidecar()->set_name(name);
    member.set_link("Gloo");
    v1::ConnectMemberRequest request;
    v1::Hello& hello = *request.mutable_hello();
    *hello.mutable_member() = member;
    hello.set_release(kRelease);
    hello.set_ip("127.0.0.1");
    hello.set_bucket_size(64 << 20);
    RETURN_IF_ERROR(Await(sidecar.membership, /*answer=*/false));
    sidecar.membership.Send(request);
    return Await(sidecar.membership, /*answer=*/true);
  }

  // The seconds from the first request to the last answer.
  absl::StatusOr<double> AskAll() {
    for (const auto& sidecar : sidecars_) {
      RETURN_IF_ERROR(Await(sidecar->connection, /*answer=*/false));
    }
    const Clock::time_point start = Clock::now();
    for (const auto& sidecar : sidecars_)
      sidecar->connection.Send(sidecar->request);
    for (const auto& sidecar : sidecars_) {
      RETURN_IF_ERROR(Await(sidecar->connection, /*answer=*/true));
      const v1::ConnectRankResponse& answer = sidecar->connection.answer();
      if (answer.has_failure()) return FromProto(answer.failure());
    }
    return SecondsSince(start);
  }

  // They follow a commit in the background, while a real trainer computes.
  absl::Status AwaitStatistics() {
    grpc::ClientContext context;
    context.set_deadline(GrpcDeadline(kTimeoutSeconds));
    v1::GetStatsRequest request;
    request.set_run(kRun);
    request.set_newest(1);
    request.set_brief(true);
    v1::GetStatsResponse response;
    RETURN_IF_ERROR(FromGrpc(stats_.GetStats(&context, request, &response),
                             "the coordinator"));
    if (response.versions().empty() ||
        response.versions().rbegin()->base_version() == 0) {
      return Internal("the coordinator made nothing of the samples");
    }
    return absl::OkStatus();
  }

  // Serves all streams until this one has its answer, or else can send.
  template <typename Awaited>
  absl::Status Await(const Awaited& stream, bool answer) {
    const Clock::time_point deadline = After(2 * kTimeoutSeconds);
    while (!(answer ? stream.answered() : stream.can_send())) {
      if (stream.broken()) return Unavailable("lost the coordinator");
      if (Clock::now() > deadline) return TimedOut("the coordinator is silent");
      Beat();
      void* tag = nullptr;
      bool ok = false;
      if (queue_.AsyncNext(&tag, &ok, GrpcDeadline(0.1)) ==
          grpc::CompletionQueue::GOT_EVENT) {
        (*static_cast<Completion*>(tag))(ok);
      }
    }
    return absl::OkStatus();
  }

  // Sends the heartbeats that are due. They are evenly staggered.
  void Beat() {
    const double due = SecondsSince(started_) / kHeartbeatSeconds *
                       static_cast<double>(sidecars_.size());
    for (; static_cast<double>(beats_) < due; ++beats_) {
      const size_t i = beats_ % sidecars_.size();
      Sidecar& sidecar = *sidecars_[i];
      if (i < members_ && sidecar.membership.can_send()) {
        sidecar.membership.Send(sidecar.heartbeat);
      }
    }
  }

  const CoordinatorProcess& coordinator_;
  v1::StatsService::Stub stats_;
  grpc::CompletionQueue queue_;
  std::vector<std::unique_ptr<Sidecar>> sidecars_;
  size_t members_ = 0;  // The first so many have been welcomed.
  const Clock::time_point started_ = Clock::now();
  uint64_t beats_ = 0;
};

// Returns the median, in milliseconds.
double PrintRow(const char* name, std::vector<Timing> timings,
                double Timing::*field) {
  std::ranges::sort(timings, {}, field);
  const auto quartile = [&](size_t which) {
    return 1e3 * timings[((timings.size() - 1) * which + 2) / 4].*field;
  };
  fmt::print("| {} | {:.1f} | {:.1f} to {:.1f} |\n", name, quartile(2),
             quartile(1), quartile(3));
  return quartile(2);
}

// The usual soft limit is 1,024, and the coordinator inherits ours.
void AllowManyConnections() {
  rlimit files = {};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

// Neither reaches the coordinator.
void MakeSimulatorsCheap() {
  // Debian's Abseil looks for deadlocks at every one of gRPC's locks.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // Otherwise each step's messages fault their pages in again.
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
}

// Whether the target is met.
absl::StatusOr<bool> Measure() {
  const uint32_t count = absl::GetFlag(FLAGS_sidecars);
  const uint32_t rounds = absl::GetFlag(FLAGS_rounds);
  if (count == 0 || rounds == 0) {
    return Invalid("--sidecars and --rounds must be 1 or more");
  }
  AllowManyConnections();
  MakeSimulatorsCheap();
  ASSIGN_OR_RETURN(const auto coordinator,
                   CoordinatorProcess::Start(absl::GetFlag(FLAGS_executable)));
  const Model model = Llama2Of7B(absl::GetFlag(FLAGS_layers));
  Simulation simulation(*coordinator, model, count);
  RETURN_IF_ERROR(simulation.Join());
  std::vector<Timing> timings;
  for (uint64_t step = 0; timings.size() < rounds; ++step) {
    ASSIGN_OR_RETURN(const Timing timing, simulation.Step(step));
    if (step >= kWarmUpSteps) timings.push_back(timing);
  }

  fmt::print("{}, {}, {}\n\n| ms | median | quartiles |\n|---|---|---|\n",
             Counted(count, "simulated sidecar"),
             Counted(model.size(), "tensor"), Counted(rounds, "round"));
  const double commit = PrintRow("commit", timings, &Timing::commit);
  PrintRow("whole step, with Begin", timings, &Timing::step);
  PrintRow("coordinator's CPU time for a step, with its statistics", timings,
           &Timing::coordinator_cpu);
  PrintRow("simulators' CPU time in the commit", timings, &Timing::own_cpu);
  const double target = absl::GetFlag(FLAGS_target_ms);
  fmt::print("\ncommit {:.1f} ms, target under {} ms: {}\n", commit, target,
             commit < target ? "met" : "MISSED");
  return commit < target;
}

}  // namespace
}  // namespace unstick::bench

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  const absl::StatusOr<bool> met = unstick::bench::Measure();
  if (met.ok()) return *met ? 0 : 1;
  fmt::print(stderr, "commit_scale: {}\n", unstick::MessageOf(met.status()));
  return 2;
}
