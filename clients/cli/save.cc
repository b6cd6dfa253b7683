// Standard input has 8 bytes of length, a Definition, and then the served bytes
// of its tensors in the order that it gives them.
#include <algorithm>
#include <cstdio>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/writer.h"
#include "clients/cli/commands.h"
#include "model/limits.h"
#include "proto/convert.h"

namespace unstick::cli {
namespace {

absl::Status ReadInput(void* to, uint64_t size) {
  if (std::fread(to, 1, size, stdin) == size) return absl::OkStatus();
  return Invalid("the input ends early");
}

absl::StatusOr<v1::Definition> ReadDefinition() {
  uint64_t size = 0;
  RETURN_IF_ERROR(ReadInput(&size, sizeof(size)));
  std::string bytes(std::min<uint64_t>(size, kMaxMessageBytes), '\0');
  RETURN_IF_ERROR(ReadInput(bytes.data(), bytes.size()));
  v1::Definition message;
  if (message.ParseFromString(bytes)) return message;
  return Invalid("the input does not begin with a definition");
}

}  // namespace

absl::Status Save(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::Definition message, ReadDefinition());
  ASSIGN_OR_RETURN(Definition parsed, FromProto(message));
  const auto definition = std::make_shared<const Definition>(std::move(parsed));
  const Manifest& manifest = definition->manifest;
  ASSIGN_OR_RETURN(
      CheckpointWriter writer,
      CheckpointWriter::Create(
          {arguments.out, arguments.overwrite, arguments.part_bytes},
          definition, arguments.step.value_or(0)));
  std::vector<std::byte> buffer(uint64_t{1} << 20);
  for (const v1::Tensor& tensor : message.tensors()) {
    const size_t position = manifest.Find(tensor.name()).value_or(0);
    const uint64_t bytes = manifest.tensors()[position].served_bytes();
    for (uint64_t at = 0; at < bytes; at += buffer.size()) {
      const auto part =
          std::span(buffer).first(std::min(buffer.size(), bytes - at));
      RETURN_IF_ERROR(ReadInput(part.data(), part.size()));
      RETURN_IF_ERROR(writer.Write(position, at, part));
    }
  }
  ASSIGN_OR_RETURN(const std::vector<Digest> digests, writer.Digests());
  return writer.Commit(ModelDigest(manifest, digests));
}

}  // namespace unstick::cli
