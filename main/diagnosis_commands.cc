#include <charconv>
#include <initializer_list>
#include <limits>
#include <string>

#include "base/text.h"
#include "main/client_flags.h"
#include "main/commands.h"

namespace unstick {
namespace {

using cli::Arguments;

void AddDetail(CLI::App& command, Arguments& arguments) {
  command.add_flag("--layers", arguments.layers, "Each layer");
  command.add_flag("--tensors", arguments.tensors,
                   "Each tensor, the worst first");
  AddNumber(command, "--worst", arguments.worst, "Only the worst N tensors", 1);
}

// Refuses the first of `flags` that was given, as in "--seed needs --mode".
void Refuse(const CLI::App& command, std::initializer_list<const char*> flags,
            const std::string& why) {
  for (const char* flag : flags) {
    if (command.count(flag) == 0) continue;
    throw CLI::ValidationError(fmt::format("{} {}", flag, why));
  }
}

void Exclude(const CLI::App& command, const char* flag,
             std::initializer_list<const char*> others) {
  if (command.count(flag) == 0) return;
  Refuse(command, others, fmt::format("does not go with {}", flag));
}

void CheckStatsFlags(const CLI::App& command, const Arguments& arguments) {
  Exclude(command, "--version", {"--from", "--to", "--last"});
  Exclude(command, "--from", {"--last"});
  Exclude(command, "--layers", {"--tensors", "--worst"});
  Exclude(command, "--json", {"--csv"});
  Exclude(command, "--mismatch", {"--layers", "--tensors", "--worst"});
  if (!arguments.csv) Refuse(command, {"--mismatch"}, "needs --csv");
  if (arguments.to > 0 && arguments.from > arguments.to) {
    Refuse(command, {"--from"}, "is above --to");
  }
}

void AddStats(CLI::App& app, ClientCommand& client) {
  Arguments& arguments = client.arguments;
  CLI::App& stats = CommandsOf(app, client)(
      "stats", cli::Stats, "Show sticking, stage times and mismatch",
      "Example: unstick stats --last 20 --worst 5 --csv", CheckStatsFlags);
  AddSidecar(stats, arguments);
  AddNumber(stats, "--version", arguments.version,
            "One version (default: the current one)", 1);
  AddNumber(stats, "--from", arguments.from,
            "A range's first version (default: 1)", 1);
  AddNumber(stats, "--to", arguments.to,
            "A range's last version (default: the current one)", 1);
  AddNumber(stats, "--last", arguments.last, "A range of the newest N", 1);
  AddDetail(stats, arguments);
  stats.add_flag("--csv", arguments.csv, "Print CSV, for spreadsheets");
  stats.add_flag("--mismatch", arguments.mismatch,
                 "With --csv: the mismatch, a row for each version and lag");
}

double LearningRate(const std::string& text) {
  using Fp32 = std::numeric_limits<float>;
  double value = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, value);
  if (parsed.ec == std::errc() && parsed.ptr == end && value >= Fp32::min() &&
      value <= Fp32::max()) {
    return value;
  }
  throw CLI::ValidationError(fmt::format(
      "--lr must be a positive number in fp32's range, such as 5e-7, not {}",
      Quoted(text)));
}

void CheckDoctorFlags(const CLI::App& command, const Arguments& arguments) {
  const size_t given = command.count("CHECKPOINT") + command.count("AFTER");
  if ((given > 0 && arguments.checkpoint.empty()) ||
      (given > 1 && arguments.later_checkpoint.empty())) {
    throw CLI::ValidationError("a checkpoint's path is empty");
  }
  if (arguments.examine_gpus) {
    Refuse(command,
           {"AFTER", "--address", "--run", "--lr", "--layers", "--tensors",
            "--worst", "--mode", "--seed", "--redraw-every", "--before-step",
            "--after-step"},
           "does not go with --gpu");
    if (given == 0)
      Refuse(command, {"--ranks", "--keep", "--tie"}, "needs a checkpoint");
    return;
  }
  Refuse(command, {"--ranks", "--nccl", "--timeout"}, "needs --gpu");
  if (given != 1) Refuse(command, {"--lr"}, "needs exactly one checkpoint");
  if (given == 0) {
    Refuse(command, {"--layers", "--tensors", "--worst", "--keep", "--tie"},
           "needs a checkpoint");
  } else {
    Refuse(command, {"--address", "--run"}, "does not go with a checkpoint");
  }
  const auto of_a_draw = {"--seed", "--redraw-every", "--before-step",
                          "--after-step"};
  if (given != 2) {
    Refuse(command, {"--mode"}, "needs two checkpoints");
    Refuse(command, of_a_draw, "needs two checkpoints");
  }
  if (!arguments.settings.mode) Refuse(command, of_a_draw, "needs --mode");
  Exclude(command, "--layers", {"--tensors", "--worst"});
  if (given == 1 && command.count("--lr") == 0) {
    throw CLI::ValidationError(
        "give the learning rate, as in --lr 5e-7, or a second checkpoint to "
        "compare with");
  }
}

void AddDoctor(CLI::App& app, ClientCommand& client) {
  Arguments& arguments = client.arguments;
  CLI::App& doctor = CommandsOf(app, client)(
      "doctor", cli::Doctor,
      "Explain the alarms, or examine checkpoints or GPUs",
      "unstick doctor                       the alarms; exits with 3 if any "
      "stands\n"
      "unstick doctor CHECKPOINT --lr 5e-7  what bf16 and fp8 would do with "
      "such updates\n"
      "unstick doctor CHECKPOINT AFTER      the sticking between the two\n"
      "unstick doctor --gpu [CHECKPOINT]    whether this machine is ready; "
      "exits with 3 if not",
      CheckDoctorFlags);
  doctor
      .add_option("CHECKPOINT", arguments.checkpoint,
                  "A safetensors file or a Hugging Face folder")
      ->type_name("");
  doctor
      .add_option("AFTER", arguments.later_checkpoint,
                  "A later checkpoint of the same model")
      ->type_name("");
  AddSidecar(doctor, arguments, "Only this run (default: all)");
  doctor
      .add_option_function<std::string>(
          "--lr",
          [&](const std::string& text) { arguments.lr = LearningRate(text); },
          "The learning rate, taken as the size of an update")
      ->type_name("RATE");
  AddDetail(doctor, arguments);
  AddKeepAndTie(doctor, arguments,
                "Leave out tensors with matching names; repeatable");
  AddRounding(doctor, arguments.settings,
              "How two checkpoints would be served (default: nearest)");
  AddNumber(doctor, "--before-step", arguments.before_step,
            "The step that selects the first one's draw (default: 0)");
  AddNumber(doctor, "--after-step", arguments.after_step,
            "The step that selects the second one's (default: 1)");
  doctor.add_flag("--gpu", arguments.examine_gpus,
                  "Check the driver, the GPUs, NCCL and the network");
  AddTimeout(doctor, arguments,
             "The longest that --gpu may take (default: 55)");
  AddNumber(
      doctor, "--ranks", arguments.ranks,
      "The trainer ranks that share the checkpoint (default: the GPUs here)",
      1);
  const char* as_sidecars = "With --gpu: as the sidecars will have it";
  CLI::Option* hold = AddChoice(doctor, "--hold", "device", "host",
                                arguments.holds_on_gpu, as_sidecars);
  CLI::Option* chunk =
      AddSize(doctor, "--chunk-size", arguments.chunk_size, as_sidecars);
  // Only now, or CLI11 would read the variables for every command.
  doctor.preparse_callback([hold, chunk](size_t /*words*/) {
    hold->envname("UNSTICK_HOLD");
    chunk->envname("UNSTICK_CHUNK_SIZE");
  });
  doctor
      .add_option("--nccl", arguments.nccl,
                  "NCCL's library (default: the one that a sidecar would take)")
      ->type_name("PATH");
}

}  // namespace

void AddDiagnosisCommands(CLI::App& app, ClientCommand& client) {
  AddStats(app, client);
  AddDoctor(app, client);
}

}  // namespace unstick
