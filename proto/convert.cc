#include "proto/convert.h"

#include <string>
#include <utility>
#include <vector>

#include "base/text.h"
#include "model/fp8.h"
#include "model/limits.h"
#include "model/names.h"
#include "model/shard_plan.h"
#include "model/work_limits.h"

namespace unstick {
namespace {

template <typename Repeated>
auto Vector(const Repeated& field) {
  return std::vector<typename Repeated::value_type>(field.begin(), field.end());
}

template <typename Values, typename Repeated>
void Fill(const Values& values, Repeated* field) {
  field->Assign(values.begin(), values.end());
}

absl::StatusOr<Dtype> DtypeOf(const std::string& name, int number) {
  if (const std::optional<Dtype> dtype = DtypeFromNumber(number)) return *dtype;
  return Invalid("tensor {} has the unknown dtype {}", Quoted(name), number);
}

absl::StatusOr<Mode> ModeOf(v1::Mode mode) {
  if (mode == v1::MODE_UNSPECIFIED || !v1::Mode_IsValid(mode)) {
    return Invalid("mode {} is unknown", static_cast<int>(mode));
  }
  return static_cast<Mode>(mode);
}

absl::StatusOr<Format> FormatOf(v1::Format format) {
  if (!v1::Format_IsValid(format)) {
    return Invalid("format {} is unknown", static_cast<int>(format));
  }
  return format == v1::FORMAT_FP8 ? Format::kFp8 : Format::kBf16;
}

// What is stored of a 16-bit run does not mention its format.
v1::Format StoredFormat(const Rounding& rounding) {
  return rounding.format == Format::kFp8 ? v1::FORMAT_FP8
                                         : v1::FORMAT_UNSPECIFIED;
}

using FileList = google::protobuf::RepeatedPtrField<v1::ModelFile>;

void AddFiles(const ModelFiles& files, FileList* list) {
  for (const auto& [name, content] : files) {
    v1::ModelFile* file = list->Add();
    file->set_name(name);
    file->set_content(content);
  }
}

ModelFiles FilesOf(const FileList& list) {
  ModelFiles files;
  for (const v1::ModelFile& file : list) files[file.name()] = file.content();
  return files;
}

void SetBox(const Box& box, v1::Box& message) {
  Fill(box.offset, message.mutable_offset());
  Fill(box.extent, message.mutable_extent());
}

Box BoxOf(const v1::Box& message) {
  return {Vector(message.offset()), Vector(message.extent())};
}

void SetCheckpointLayout(const CheckpointLayout& layout,
                         v1::CheckpointLayout& message) {
  for (const SavedTensor& tensor : layout) {
    v1::SavedTensor& out = *message.add_tensors();
    out.set_name(tensor.name);
    Fill(tensor.aliases, out.mutable_aliases());
    Fill(tensor.shape, out.mutable_shape());
    out.set_transposed(tensor.transposed);
    for (const SavedTensor::Part& part : tensor.parts) {
      v1::SavedTensor::Part& added = *out.add_parts();
      added.set_tensor(part.tensor);
      SetBox(part.source, *added.mutable_source());
      SetBox(part.target, *added.mutable_target());
    }
  }
}

}  // namespace

CheckpointLayout FromProto(const v1::CheckpointLayout& message) {
  CheckpointLayout layout;
  for (const v1::SavedTensor& in : message.tensors()) {
    layout.push_back(
        {in.name(), Vector(in.aliases()), Vector(in.shape()), in.transposed()});
    for (const v1::SavedTensor::Part& part : in.parts()) {
      layout.back().parts.push_back(
          {part.tensor(), BoxOf(part.source()), BoxOf(part.target())});
    }
  }
  return layout;
}

void SetRegion(const Region& region, v1::Shard& message) {
  if (const auto* box = std::get_if<Box>(&region)) {
    SetBox(*box, *message.mutable_box());
  } else {
    message.mutable_range()->set_start(std::get<FlatRange>(region).start);
    message.mutable_range()->set_count(std::get<FlatRange>(region).count);
  }
}

Region RegionOf(const v1::Shard& message, const Shape& shape) {
  if (message.has_box()) return BoxOf(message.box());
  if (!message.has_range()) return WholeTensor(shape);
  return FlatRange{message.range().start(), message.range().count()};
}

v1::Layout ToProto(const Layout& layout) {
  v1::Layout message;
  for (const Shard& shard : layout.shards) {
    v1::Shard& out = *message.add_shards();
    out.set_name(shard.name);
    out.set_dtype(static_cast<v1::Dtype>(shard.dtype));
    Fill(shard.shape, out.mutable_shape());
    SetRegion(shard.region, out);
  }
  for (const Tie& tie : layout.ties) {
    Fill(tie, message.add_ties()->mutable_names());
  }
  Fill(layout.exponents, message.mutable_exponents());
  return message;
}

absl::StatusOr<Layout> FromProto(const v1::Layout& message) {
  // Before the copy is made.
  RETURN_IF_ERROR(CheckCount(message.shards_size(), "shards of one rank",
                             kMaxShardsPerRank));
  Layout layout;
  for (const v1::Shard& in : message.shards()) {
    Shard& shard = layout.shards.emplace_back();
    shard.name = in.name();
    ASSIGN_OR_RETURN(shard.dtype, DtypeOf(in.name(), in.dtype()));
    shard.shape = Vector(in.shape());
    shard.region = RegionOf(in, shard.shape);
  }
  for (const v1::Tie& tie : message.ties()) {
    layout.ties.push_back(Vector(tie.names()));
  }
  layout.exponents = Vector(message.exponents());
  RETURN_IF_ERROR(CheckLayout(layout));
  return layout;
}

v1::Definition ToProto(const Definition& definition, bool with_files) {
  v1::Definition message;
  message.set_seed(definition.rounding.seed);
  message.set_mode(static_cast<v1::Mode>(definition.rounding.mode));
  message.set_redraw_every(definition.rounding.redraw_every);
  message.set_format(StoredFormat(definition.rounding));
  Fill(definition.keep, message.mutable_keep());
  for (const Tensor& tensor : definition.manifest.tensors()) {
    v1::Tensor& out = *message.add_tensors();
    out.set_name(tensor.name);
    Fill(tensor.shape, out.mutable_shape());
    out.set_dtype(static_cast<v1::Dtype>(tensor.dtype));
    out.set_rounded(tensor.rounded);
    if (tensor.exponent) out.set_exponent(*tensor.exponent);
    Fill(tensor.aliases, out.mutable_aliases());
  }
  if (!with_files) return message;
  AddFiles(definition.files, message.mutable_files());
  if (!definition.layout.empty())
    SetCheckpointLayout(definition.layout, *message.mutable_layout());
  return message;
}

absl::StatusOr<Definition> FromProto(const v1::Definition& message) {
  ASSIGN_OR_RETURN(const Mode mode, ModeOf(message.mode()));
  ASSIGN_OR_RETURN(const Format format, FormatOf(message.format()));
  Settings settings = {.redraw_every = message.redraw_every(),
                       .files = FilesOf(message.files())};
  RETURN_IF_ERROR(CheckSettings(settings));
  std::vector<Tensor> tensors;
  for (const v1::Tensor& in : message.tensors()) {
    ASSIGN_OR_RETURN(const Dtype dtype, DtypeOf(in.name(), in.dtype()));
    tensors.push_back({in.name(), Vector(in.shape()), dtype, in.rounded(),
                       Vector(in.aliases()), ServedDtype(mode)});
    if (in.has_exponent()) tensors.back().exponent = in.exponent();
  }
  RETURN_IF_ERROR(CheckTensors(tensors));
  return Definition{{message.seed(), mode, message.redraw_every(), format},
                    Patterns(message.keep().begin(), message.keep().end()),
                    Manifest(std::move(tensors)),
                    std::move(settings.files),
                    FromProto(message.layout())};
}

void SetSettings(const Settings& settings, v1::Join& join) {
  v1::Settings& out = *join.mutable_settings();
  if (settings.seed) out.set_seed(*settings.seed);
  if (settings.mode) out.set_mode(static_cast<v1::Mode>(*settings.mode));
  if (settings.redraw_every) out.set_redraw_every(*settings.redraw_every);
  if (settings.keep) {
    Fill(*settings.keep, out.mutable_keep()->mutable_patterns());
  }
  if (settings.format)
    out.set_format(static_cast<v1::Format>(*settings.format));
  Fill(settings.quantize, out.mutable_quantize());
  out.mutable_exponents()->insert(settings.exponents.begin(),
                                  settings.exponents.end());
  out.set_afresh(settings.afresh);
  AddFiles(settings.files, join.mutable_files());
  if (settings.layout)
    SetCheckpointLayout(*settings.layout, *join.mutable_layout());
}

absl::StatusOr<Settings> SettingsOf(const v1::Join& join) {
  RETURN_IF_ERROR(CheckCount(join.launch().size(), "bytes of a launch's name",
                             kMaxNameBytes));
  const v1::Settings& in = join.settings();
  Settings settings = {.afresh = in.afresh(), .files = FilesOf(join.files())};
  if (join.has_layout()) settings.layout = FromProto(join.layout());
  if (in.has_seed()) settings.seed = in.seed();
  if (in.mode() != v1::MODE_UNSPECIFIED) {
    ASSIGN_OR_RETURN(settings.mode, ModeOf(in.mode()));
  }
  if (in.has_redraw_every()) settings.redraw_every = in.redraw_every();
  if (in.format() != v1::FORMAT_UNSPECIFIED) {
    ASSIGN_OR_RETURN(settings.format, FormatOf(in.format()));
  }
  settings.quantize = {in.quantize().begin(), in.quantize().end()};
  for (const auto& one : in.exponents())
    settings.exponents[one.first] = one.second;
  if (in.has_keep()) {
    settings.keep.emplace(in.keep().patterns().begin(),
                          in.keep().patterns().end());
  }
  RETURN_IF_ERROR(CheckSettings(settings));
  return settings;
}

v1::Version RecordOf(const Definition& definition, uint64_t step,
                     const Accepted& accepted) {
  v1::Version version;
  version.set_step(step);
  version.set_digest(ToHex(accepted.model_digest));
  version.set_seed(definition.rounding.seed);
  version.set_mode(static_cast<v1::Mode>(definition.rounding.mode));
  version.set_redraw_every(definition.rounding.redraw_every);
  version.set_format(StoredFormat(definition.rounding));
  version.set_tensors(definition.manifest.tensors().size());
  version.set_bytes(definition.manifest.served_bytes());
  v1::Counts& counts = *version.mutable_counts();
  counts.set_rounded(accepted.rounded);
  counts.set_on_grid(accepted.total.on_grid);
  counts.set_saturated(accepted.total.saturated);
  return version;
}

v1::Piece ToProto(const Piece& piece) {
  v1::Piece message;
  message.set_slice(piece.slice);
  message.set_length(piece.length);
  message.set_rows(piece.rows);
  message.set_buffer_offset(piece.buffer_offset);
  message.set_buffer_stride(piece.buffer_stride);
  message.set_slice_offset(piece.slice_offset);
  message.set_slice_stride(piece.slice_stride);
  return message;
}

Piece FromProto(const v1::Piece& message) {
  return {message.slice(),         message.length(),
          message.rows(),          message.buffer_offset(),
          message.buffer_stride(), message.slice_offset(),
          message.slice_stride()};
}

v1::Failure ToProto(const absl::Status& status) {
  v1::Failure message;
  message.set_code(status.raw_code());
  message.set_message(Printable(MessageOf(status)));
  return message;
}

absl::Status FromProto(const v1::Failure& message) {
  // A failure must never read as success.
  return {message.code() == 0 ? absl::StatusCode::kUnknown
                              : static_cast<absl::StatusCode>(message.code()),
          message.message()};
}

const char* FormatName(const v1::Version& version) {
  return FormatName(FormatOf(version.format()).value_or(Format::kBf16),
                    static_cast<Mode>(version.mode()));
}

const char* TransportName(v1::Transport transport) {
  return transport == v1::TRANSPORT_SHARED ? "shared" : "stream";
}

const char* VerificationName(v1::Verification verification) {
  if (verification == v1::VERIFICATION_READ_BACK) return "read-back";
  return verification == v1::VERIFICATION_RECEIVED ? "received" : "unverified";
}

}  // namespace unstick
