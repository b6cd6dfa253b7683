#include "clients/cli/checkpoint_sink.h"

#include <algorithm>

namespace unstick::cli {

absl::Status CheckpointSink::Start(
    const v1::Version& version, std::shared_ptr<const Definition> definition) {
  definition_ = std::move(definition);
  progress_.Restart(version.bytes());
  ASSIGN_OR_RETURN(writer_, CheckpointWriter::Create(destination_, definition_,
                                                     version.step()));
  return absl::OkStatus();
}

absl::Status CheckpointSink::Copy(std::span<const Piece> pieces,
                                  std::span<const std::byte> buffer,
                                  const Mapping* mapping) {
  constexpr uint64_t kStep = uint64_t{8} << 20;
  const std::vector<Tensor>& tensors = definition_->manifest.tensors();
  for (const Piece& piece : pieces) {
    if (piece.slice >= tensors.size()) return PieceOutOfBounds();
    const Tensor& tensor = tensors[piece.slice];
    const uint64_t size = SizeOf(tensor.served_dtype());
    if (!PieceFits(piece, buffer.size(), ElementCount(tensor.shape), size)) {
      return PieceOutOfBounds();
    }
    for (uint64_t row = 0; row < piece.rows; ++row) {
      const uint64_t to =
          (piece.slice_offset + row * piece.slice_stride) * size;
      const auto run =
          buffer.subspan(piece.buffer_offset + row * piece.buffer_stride * size,
                         piece.length * size);
      for (uint64_t at = 0; at < run.size(); at += kStep) {
        const auto part = run.subspan(at, std::min(kStep, run.size() - at));
        RETURN_IF_ERROR(writer_.Write(piece.slice, to + at, part));
        progress_.Advance(part.size());
        // Else this process would seem to hold the whole model.
        resident_ += part.size();
        if (mapping == nullptr || resident_ < kStep) continue;
        mapping->Evict();
        resident_ = 0;
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Digest>> CheckpointSink::Digests() {
  ASSIGN_OR_RETURN(std::vector<Digest> digests, writer_.Digests());
  model_digest_ = ModelDigest(definition_->manifest, digests);
  return digests;
}

}  // namespace unstick::cli
