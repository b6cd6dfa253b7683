// The commands that move checkpoints: push, pull and round.
#include <algorithm>
#include <utility>

#include "base/text.h"
#include "checkpoint/model_config.h"
#include "checkpoint/round.h"
#include "checkpoint/terms.h"
#include "clients/cli/checkpoint_sink.h"
#include "clients/cli/commands.h"
#include "clients/cli/console.h"
#include "clients/cli/json_output.h"
#include "clients/cli/text_output.h"
#include "clients/cpp/publisher.h"
#include "kernels/cpu/pass.h"
#include "kernels/cpu/simd.h"
#include "proto/convert.h"

namespace unstick::cli {
namespace {

// Disks are slow, and the sidecar ends a lease that holds up a trainer.
constexpr double kPullLeaseSeconds = 6 * 3600;

// Warnings wait for success, so that a failure prints one message.
class Warnings {
 public:
  explicit Warnings(std::vector<std::string> texts = {})
      : texts_(std::move(texts)) {}

  auto Collector() {
    return [this](const std::string& text) { texts_.push_back(text); };
  }
  void CheckLoadable(const Destination& destination,
                     const Definition& definition) {
    if (!destination.is_folder() || definition.files.contains(kConfigFile) ||
        IsAdapter(definition.files)) {
      return;
    }
    texts_.emplace_back(
        "the weights came with no config.json, so the folder has none and "
        "engines cannot load it as it is");
  }
  void CheckSaturation(const v1::Version& version) {
    if (version.format() != v1::FORMAT_FP8 || version.counts().saturated() == 0)
      return;
    texts_.push_back(fmt::format(
        "{} saturated: too large for the exponent that the tensor keeps",
        Counted(version.counts().saturated(), "weight")));
  }
  void Print() const {
    for (const std::string& text : texts_) PrintWarning(text);
  }

 private:
  std::vector<std::string> texts_;
};

Destination DestinationOf(const Arguments& arguments) {
  return {arguments.out, arguments.overwrite, arguments.part_bytes};
}

// If the sidecar cannot say, the publisher is about to find out why.
void InheritFromRun(const Arguments& arguments, Asked& asked,
                    std::optional<Format>& format) {
  if (arguments.settings.afresh) return;
  const auto connection = Connection::Open(ConnectOptionsOf(arguments));
  if (!connection.ok()) return;
  const auto run = (*connection)->GetRun(arguments.run);
  if (!run.ok()) return;
  const v1::Definition& definition = run->definition();
  asked.inherited_keep = {definition.keep().begin(), definition.keep().end()};
  if (!format && definition.format() == v1::FORMAT_FP8) format = Format::kFp8;
  // Its first version has settled that it has masters.
  asked.all_are_masters |=
      std::ranges::any_of(definition.tensors(), &v1::Tensor::rounded);
}

}  // namespace

absl::Status Push(const Arguments& arguments) {
  ASSIGN_OR_RETURN(Checkpoint checkpoint,
                   Checkpoint::Open(arguments.checkpoint, arguments.ties));
  Asked asked = {arguments.settings, arguments.step, arguments.all_are_masters};
  std::optional<Format> format = asked.settings.format;
  if (IsNarrow(checkpoint) ||
      TermsFor(checkpoint, asked).settings.keep != asked.settings.keep) {
    InheritFromRun(arguments, asked, format);
  }
  RETURN_IF_ERROR(WidenFor(format, checkpoint));
  Terms terms = TermsFor(checkpoint, asked);
  Warnings warnings(terms.warnings);
  PublisherOptions options = {.connect = ConnectOptionsOf(arguments),
                              .run = arguments.run,
                              .settings = std::move(terms.settings)};
  options.connect.timeout = arguments.timeout.value_or(options.connect.timeout);
  options.connect.on_warning = warnings.Collector();
  ASSIGN_OR_RETURN(const auto publisher,
                   Publisher::Connect(std::move(options)));

  Progress progress("pushing", checkpoint.bytes());
  const auto read = [&](size_t shard, FlatRange part, std::byte* to) {
    progress.Advance(part.count *
                     SizeOf(checkpoint.layout().shards[shard].dtype));
    return checkpoint.Read(shard, part, to);
  };
  ASSIGN_OR_RETURN(const v1::Version version,
                   publisher->Publish(checkpoint.layout(), read, terms.step));
  progress.Erase();
  warnings.Print();
  return Print(arguments.json ? VersionJson(version)
                              : "committed " + DescribeVersion(version) + "\n");
}

absl::Status Pull(const Arguments& arguments) {
  const Destination destination = DestinationOf(arguments);
  RETURN_IF_ERROR(CheckDestination(destination));
  Warnings warnings;
  SubscriberOptions options = {.connect = ConnectOptionsOf(arguments),
                               .run = arguments.run,
                               .lease = kPullLeaseSeconds};
  options.connect.on_warning = warnings.Collector();
  ASSIGN_OR_RETURN(const auto subscriber,
                   Subscriber::Connect(std::move(options)));

  Progress progress("pulling");
  CheckpointSink sink(destination, progress);
  ASSIGN_OR_RETURN(
      const v1::Version version,
      subscriber->LoadAll(sink, {.version = arguments.version,
                                 .timeout = arguments.timeout.value_or(0)}));
  RETURN_IF_ERROR(sink.Commit());
  progress.Erase();
  warnings.CheckLoadable(destination, sink.definition());
  warnings.Print();
  if (arguments.quiet) return absl::OkStatus();
  return Print(arguments.json
                   ? VersionJson(version)
                   : fmt::format("wrote {}: {}\n", Printable(arguments.out),
                                 DescribeVersion(version)));
}

absl::Status Round(const Arguments& arguments) {
  if (!cpu::PassesSelfCheck()) {
    return Internal("the {} kernel fails its self-check on this processor",
                    cpu::SimdTarget());
  }
  ASSIGN_OR_RETURN(Checkpoint checkpoint,
                   Checkpoint::Open(arguments.checkpoint, arguments.ties));
  RETURN_IF_ERROR(WidenFor(arguments.settings.format, checkpoint));
  const Destination destination = DestinationOf(arguments);
  const Terms terms = TermsFor(checkpoint, {arguments.settings, arguments.step,
                                            arguments.all_are_masters});
  Progress progress("rounding", checkpoint.bytes());
  ASSIGN_OR_RETURN(
      const RoundedCheckpoint result,
      RoundCheckpoint(checkpoint, terms.settings, terms.step, destination,
                      [&](uint64_t bytes) { progress.Advance(bytes); }));
  progress.Erase();

  Warnings warnings(terms.warnings);
  for (const std::string& text : result.plan.warnings) {
    warnings.Collector()(text);
  }
  warnings.CheckLoadable(destination, *result.plan.definition);
  const v1::Version weights =
      RecordOf(*result.plan.definition, terms.step, result.accepted);
  warnings.CheckSaturation(weights);
  warnings.Print();
  return Print(arguments.json
                   ? RoundedJson(weights)
                   : fmt::format("wrote {} ({})\n", Printable(arguments.out),
                                 DescribeWeights(weights)));
}

}  // namespace unstick::cli
