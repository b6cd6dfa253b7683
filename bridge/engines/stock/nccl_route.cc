// The route into a stock engine: its own protocol, with a link as NCCL rank 0.
#include <any>

#include "base/text.h"
#include "bridge/engines/route.h"
#include "bridge/engines/stock/group.h"
#include "proto/convert.h"

namespace unstick {
namespace {

// Each name that the engine is told, with its tensor's position. A tie goes
// under all its names, since the engine may keep them apart.
std::map<std::string, size_t> SentNames(const Shipment& shipment) {
  std::map<std::string, size_t> sent;
  for (size_t position = 0; position < shipment.model.tensors().size();
       ++position) {
    const SavedTensor& tensor = shipment.model.tensors()[position];
    std::vector<std::string> own = tensor.aliases;
    own.push_back(tensor.name);
    for (const std::string& name : own) {
      if (const auto theirs = shipment.names.Sent(name))
        sent.emplace(*theirs, position);
    }
  }
  return sent;
}

// The parameters that nothing would fill even if no tensor were skipped.
std::set<std::string> Unfilled(const Shipment& shipment,
                               const Readings& listed) {
  std::map<std::string, size_t> all = SentNames(shipment);
  for (const auto& [name, theirs] : shipment.names.skipped) {
    all.emplace(theirs, shipment.model.manifest().Find(name).value_or(0));
  }
  const std::vector<std::string> names = Assign(all, listed).unfilled;
  return {names.begin(), names.end()};
}

// For each saved tensor, a value that changes only if it is sure to have. A few
// weights from a larger tensor may well stay as they were.
std::vector<Digest> SignsOfChange(const SavedModel& model,
                                  std::span<const Digest> of_run) {
  std::vector<Digest> signs;
  for (const SavedTensor& tensor : model.tensors()) {
    Digest& sign = signs.emplace_back();
    for (const SavedTensor::Part& part : tensor.parts) {
      const size_t source = model.SourceOf(part);
      if (tensor.shape.size() > 1 ||
          part.source.extent == model.run().tensors()[source].shape) {
        sign.Add(of_run[source].value());
      }
    }
  }
  return signs;
}

absl::Status CheckFit(const Assignment& assignment, const Manifest& manifest,
                      const std::set<std::string>& unfilled) {
  std::vector<std::string> problems;
  std::vector<std::string> names;
  names.reserve(assignment.unmatched.size());
  for (size_t position : assignment.unmatched) {
    names.push_back(Quoted(manifest.tensors()[position].name));
  }
  if (!names.empty())
    problems.push_back("it has no place for " + JoinSome(names));
  names.clear();
  for (const std::string& name : unfilled) names.push_back(Quoted(name));
  if (!names.empty())
    problems.push_back("nothing fills its " + JoinSome(names));
  if (problems.empty()) return absl::OkStatus();
  return Refused("{}: map names with --rename, or leave some out with --skip",
                 JoinSome(problems, ", and "));
}

// It outlasts a failed load, so that a retry is judged no more leniently.
struct Notes {
  bool asked = false;
  Readings listed;  // Before the first load. Empty without a weight checker.
  History history;
};

Notes& NotesIn(std::any& notes) {
  if (notes.type() != typeid(Notes)) notes = Notes();
  return std::any_cast<Notes&>(notes);
}

class NcclRoute final : public EngineRoute {
 public:
  explicit NcclRoute(const RouteContext& context) : context_(context) {}

  absl::Status Prepare(const Update& update) override {
    absl::Status status = Plan(update);
    if (!status.ok()) group_ = nullptr;
    return status;
  }

  // With a weight checker, it hashes the whole model.
  bool PreparesQuickly() const override {
    return NotesIn(context_.notes).listed.empty();
  }

  absl::StatusOr<Proof> Load(const Update& update) override {
    const SavedModel& model = update.shipment->model;
    const Manifest& manifest = model.manifest();
    RETURN_IF_ERROR(group_->Invite());
    RETURN_IF_ERROR(
        group_->Send(update.version.number(), SendBatches(sent_, model)));

    loaded_ = {update.shipment, std::move(assignment_)};
    Notes& notes = NotesIn(context_.notes);
    if (notes.listed.empty()) return Proof();
    ASSIGN_OR_RETURN(loaded_.readings, dialect_->Read(""));
    ASSIGN_OR_RETURN(
        const auto of_run,
        FromBytes<Digest>(update.digests, model.run().tensors().size(),
                          "digests"));
    const std::vector<Digest> digests = SignsOfChange(model, of_run);
    ASSIGN_OR_RETURN(const std::set<size_t> read_back,
                     Judge({manifest, digests, loaded_.assignment, predictions_,
                            notes.listed, loaded_.readings},
                           notes.history));
    Proof proof = {read_back.size()};
    for (const auto& [position, homes] : loaded_.assignment.homes) {
      if (read_back.contains(position)) continue;
      proof.received.push_back(manifest.tensors()[position].name);
    }
    return proof;
  }

  absl::Status Check(Depth depth) override {
    if (loaded_.readings.empty() || !dialect_->TakesAudits())
      return absl::OkStatus();
    const std::string spot = depth == Depth::kSpot ? Spot() : "";
    if (depth == Depth::kSpot && spot.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const Readings now, dialect_->Read(spot));
    return Audit(now, loaded_.readings, loaded_.assignment,
                 loaded_.shipment->model.manifest());
  }

 private:
  absl::Status Plan(const Update& update) {
    const SavedModel& model = update.shipment->model;
    const Manifest& manifest = model.manifest();
    if (dialect_ == nullptr) {
      ASSIGN_OR_RETURN(dialect_,
                       DialectOf(context_.http, context_.server.identity()));
    }
    Notes& notes = NotesIn(context_.notes);
    if (!notes.asked) {
      ASSIGN_OR_RETURN(notes.listed, dialect_->Read(""));
      notes.asked = true;
    }
    const Readings& listed = notes.listed;
    if (listed.empty() && !context_.server.identity().has_fp8_checkpoint &&
        update.version.format() == v1::FORMAT_FP8) {
      return Refused(
          "it has no weight checker to show a place for the scales of fp8 "
          "weights: use the plug-in");
    }
    sent_ = SentNames(*update.shipment);
    assignment_ = {};
    if (!listed.empty()) {
      assignment_ = Assign(sent_, listed);
      std::set<std::string> unfilled = Unfilled(*update.shipment, listed);
      EraseSkipped(context_.spec, unfilled);
      RETURN_IF_ERROR(CheckFit(assignment_, manifest, unfilled));
    }

    if (group_ == nullptr || group_->HasEnded()) {
      ASSIGN_OR_RETURN(group_, Group::Start(context_, *dialect_));
    }
    if (!dialect_->joining().needs_pause) RETURN_IF_ERROR(group_->Invite());
    ASSIGN_OR_RETURN(predictions_,
                     group_->Predict(update.version.number(),
                                     HashBatches(assignment_, listed, model)));
    return absl::OkStatus();
  }

  // The parameter with the smallest tensor, if one alone can be read.
  std::string Spot() const {
    std::string smallest;
    uint64_t least = UINT64_MAX;
    if (!dialect_->TakesSpotChecks()) return smallest;
    for (const auto& [name, parameter] : loaded_.assignment.parameters) {
      if (parameter.sources.empty()) continue;
      const uint64_t bytes = loaded_.shipment->model.manifest()
                                 .tensors()[parameter.sources[0]]
                                 .served_bytes();
      if (bytes >= least) continue;
      least = bytes;
      smallest = name;
    }
    return smallest;
  }

  const RouteContext context_;
  std::unique_ptr<Dialect> dialect_;
  std::unique_ptr<Group> group_;

  // Of the update that has been prepared.
  std::map<std::string, size_t> sent_;
  Assignment assignment_;
  Predictions predictions_;

  // Of the last one that was loaded, which serves on if the next is refused.
  struct {
    std::shared_ptr<const Shipment> shipment;
    Assignment assignment;
    Readings readings = {};
  } loaded_;
};

}  // namespace

std::unique_ptr<EngineRoute> MakeNcclRoute(const RouteContext& context) {
  return std::make_unique<NcclRoute>(context);
}

}  // namespace unstick
