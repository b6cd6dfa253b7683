// The client commands of `unstick`. Each prints its own result.
#ifndef UNSTICK_CLIENTS_CLI_COMMANDS_H_
#define UNSTICK_CLIENTS_CLI_COMMANDS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "model/definition.h"
#include "model/layout.h"
#include "unstick/v1/engines.pb.h"

namespace unstick::cli {

// The values of all flags. Each command reads those that it declares.
struct Arguments {
  std::string address;
  std::string run;
  std::string transport = "auto";
  std::optional<double> timeout;
  bool json = false;

  std::string checkpoint;
  std::string out;
  bool overwrite = false;
  bool quiet = false;
  uint64_t part_bytes = 0;
  std::optional<uint64_t> step;
  bool all_are_masters = false;
  Settings settings;
  std::vector<Tie> ties;

  uint64_t version = 0;
  uint64_t last = 0;
  std::optional<uint64_t> after;
  uint64_t count = 0;
  std::string gpu;
  bool only_alive = false;

  v1::EngineSpec engine;

  uint64_t from = 0;
  uint64_t to = 0;
  bool layers = false;
  bool tensors = false;
  uint64_t worst = 0;
  bool csv = false;
  bool mismatch = false;

  double lr = 0;
  std::string later_checkpoint;
  uint64_t before_step = 0;
  uint64_t after_step = 1;

  bool examine_gpus = false;
  uint64_t ranks = 0;
  bool holds_on_gpu = true;
  uint64_t chunk_size = 0;
  std::string nccl;
};

absl::Status Push(const Arguments& arguments);
absl::Status Pull(const Arguments& arguments);
absl::Status Round(const Arguments& arguments);
// For the Python package: writes the served tensors that come on standard
// input.
absl::Status Save(const Arguments& arguments);

absl::Status Ping(const Arguments& arguments);
absl::Status Status(const Arguments& arguments);
absl::Status Versions(const Arguments& arguments);
absl::Status Watch(const Arguments& arguments);

absl::Status ListRuns(const Arguments& arguments);
absl::Status DeleteRun(const Arguments& arguments);
absl::Status Pin(const Arguments& arguments);
absl::Status Unpin(const Arguments& arguments);
absl::Status RollBack(const Arguments& arguments);

absl::Status Stats(const Arguments& arguments);

// Unlike 1 and 2, it means that the command itself worked.
inline constexpr int kAlarmExitCode = 3;

// Returns the exit code. Given --gpu or checkpoints, it is one of those below.
absl::StatusOr<int> Doctor(const Arguments& arguments);
absl::StatusOr<int> ExamineGpus(const Arguments& arguments);
absl::Status ForecastCheckpoint(const Arguments& arguments);
absl::Status CompareCheckpoints(const Arguments& arguments);

absl::Status AddEngine(const Arguments& arguments);
absl::Status ListEngines(const Arguments& arguments);
absl::Status RemoveEngine(const Arguments& arguments);
absl::Status WaitForEngines(const Arguments& arguments);

absl::Status Release(const Arguments& arguments);
absl::Status Reclaim(const Arguments& arguments);

}  // namespace unstick::cli

#endif  // UNSTICK_CLIENTS_CLI_COMMANDS_H_
