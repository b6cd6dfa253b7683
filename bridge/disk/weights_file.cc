#include "bridge/disk/weights_file.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "base/text.h"
#include "model/limits.h"
#include "proto/convert_cluster.h"
#include "unstick/v1/weights_file.pb.h"

namespace unstick {
namespace {

constexpr std::array<char, 8> kMagic = {'U', 'N', 'S', 'T', 'I', 'C', 'K', 'W'};
constexpr uint64_t kFormat = 1;
// The ledger's own sync may have to wait for whatever is not on disk yet.
constexpr uint64_t kMostUnsynced = 64 << 20;

struct Preamble {
  std::array<char, 8> magic = {};
  uint64_t format = 0;
  uint64_t header_size = 0;
  uint64_t header_sum = 0;
};

template <typename T>
std::span<std::byte> BytesOf(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

class Checksum {
 public:
  Checksum() { XXH3_64bits_reset(state_.get()); }
  void Add(std::span<const std::byte> bytes) {
    XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
  }
  uint64_t value() const { return XXH3_64bits_digest(state_.get()); }

 private:
  std::unique_ptr<XXH3_state_t, XXH_errorcode (*)(XXH3_state_t*)> state_ = {
      XXH3_createState(), XXH3_freeState};
};

// Returns where the data starts.
absl::StatusOr<uint64_t> ReadHeader(const File& file,
                                    v1::WeightsHeader& header) {
  Preamble preamble;
  RETURN_IF_ERROR(file.Read(0, BytesOf(preamble)));
  if (preamble.magic != kMagic || preamble.format == 0) {
    return Invalid("{} is not a file of Unstick's weights", file.name());
  }
  if (preamble.format > kFormat) {
    return Refused(
        "{} has format {}, and this release reads up to {}: upgrade Unstick",
        file.name(), preamble.format, kFormat);
  }
  absl::Status damaged = WrongBits("the header of {} is damaged", file.name());
  if (preamble.header_size > kMaxMessageBytes) return damaged;
  std::string bytes(std::min(preamble.header_size, file.size_when_opened()), 0);
  RETURN_IF_ERROR(
      file.Read(sizeof(preamble), std::as_writable_bytes(std::span(bytes))));
  if (XXH3_64bits(bytes.data(), bytes.size()) != preamble.header_sum ||
      !header.ParseFromString(bytes)) {
    return damaged;
  }
  return sizeof(preamble) + bytes.size();
}

absl::Status CheckLabel(const v1::WeightsLabel& found,
                        const v1::WeightsLabel& wanted) {
  if (found.ledger_id() != wanted.ledger_id()) {
    return Refused("it belongs to another ledger, {}",
                   Quoted(found.ledger_id()));
  }
  if (found.run() != wanted.run() || found.number() != wanted.number()) {
    return Refused("it holds version {} of run {}", found.number(),
                   Quoted(found.run()));
  }
  if (found.digest() != wanted.digest()) {
    return Refused("it has the digest {}, and the ledger has {}",
                   Quoted(found.digest()), Quoted(wanted.digest()));
  }
  return absl::OkStatus();
}

absl::StatusOr<Storage> StorageOf(const v1::WeightsHeader& header,
                                  const v1::WeightsLabel& label,
                                  const Definition* definition) {
  RETURN_IF_ERROR(CheckLabel(header.label(), label));
  Storage storage;
  ASSIGN_OR_RETURN(storage.definition, FromProto(header.definition()));
  if (definition != nullptr && storage.definition != *definition) {
    return Refused(
        "the run has been started afresh since, with other tensors or another "
        "rounding");
  }
  ASSIGN_OR_RETURN(storage.holding,
                   FromProto(header.holding(), storage.definition.manifest));
  if (!std::ranges::equal(header.offsets(), storage.holding.extents, {}, {},
                          &Extent::offset)) {
    return Refused("its data is not laid out as this release lays it out");
  }
  return storage;
}

}  // namespace

absl::Status WriteWeightsFile(const File& file, const v1::WeightsLabel& label,
                              uint64_t origin, const Storage& storage,
                              const Pieces& pieces) {
  v1::WeightsHeader header;
  *header.mutable_label() = label;
  header.set_origin(origin);
  *header.mutable_definition() =
      ToProto(storage.definition, /*with_files=*/false);
  *header.mutable_holding() = ToProto(storage.holding);
  for (const Extent& extent : storage.holding.extents) {
    header.add_offsets(extent.offset);
  }
  const std::string bytes = header.SerializeAsString();
  Preamble preamble = {kMagic, kFormat, bytes.size(),
                       XXH3_64bits(bytes.data(), bytes.size())};
  RETURN_IF_ERROR(file.Write(0, BytesOf(preamble)));
  RETURN_IF_ERROR(
      file.Write(sizeof(preamble), std::as_bytes(std::span(bytes))));

  const uint64_t start = sizeof(preamble) + bytes.size();
  const uint64_t size = storage.holding.size;
  Checksum checksum;
  for (uint64_t at = 0, synced = 0; at < size; at += pieces.window.size()) {
    if (at - synced >= kMostUnsynced) {
      RETURN_IF_ERROR(file.Sync());
      synced = at;
    }
    const auto piece =
        pieces.window.first(std::min(pieces.window.size(), size - at));
    RETURN_IF_ERROR(pieces.each(at, piece.size()));
    checksum.Add(piece);
    RETURN_IF_ERROR(file.Write(start + at, piece));
  }
  uint64_t sum = checksum.value();
  RETURN_IF_ERROR(file.Write(start + size, BytesOf(sum)));
  return file.Sync();
}

bool HasOrigin(const std::filesystem::path& path, uint64_t origin) {
  const absl::StatusOr<File> file = File::OpenToRead(path);
  v1::WeightsHeader header;
  return file.ok() && ReadHeader(*file, header).ok() &&
         header.origin() == origin;
}

uint64_t StoredFingerprint(const Definition& definition) {
  const std::string bytes =
      ToProto(definition, /*with_files=*/false).SerializeAsString();
  return XXH3_64bits(bytes.data(), bytes.size());
}

absl::StatusOr<WeightsFile> WeightsFile::Open(const std::filesystem::path& path,
                                              const v1::WeightsLabel& label,
                                              const Definition& definition) {
  return Check(path, label, &definition);
}

absl::StatusOr<WeightsFile> WeightsFile::Inspect(
    const std::filesystem::path& path, const v1::WeightsLabel& label) {
  return Check(path, label, nullptr);
}

absl::StatusOr<WeightsFile> WeightsFile::Check(
    const std::filesystem::path& path, v1::WeightsLabel label,
    const Definition* definition) {
  WeightsFile self;
  ASSIGN_OR_RETURN(self.file_, File::OpenToRead(path));
  v1::WeightsHeader header;
  ASSIGN_OR_RETURN(self.data_start_, ReadHeader(self.file_, header));
  self.digest_ = header.label().digest();
  if (definition == nullptr) label.set_digest(self.digest_);
  absl::StatusOr<Storage> storage = StorageOf(header, label, definition);
  RETURN_IF_ERROR(
      WithContext(self.file_.name() + " is refused", storage.status()));
  const uint64_t found = self.file_.size_when_opened();
  const uint64_t due =
      self.data_start_ + storage->holding.size + sizeof(uint64_t);
  if (found != due) {
    return WrongBits("{} is {}: it has {} bytes, not {}", self.file_.name(),
                     found < due ? "truncated" : "damaged", found, due);
  }
  self.origin_ = header.origin();
  self.storage_ = std::make_shared<const Storage>(*std::move(storage));
  return self;
}

absl::Status WeightsFile::Read(const Pieces& pieces) const {
  const uint64_t size = storage_->holding.size;
  Checksum checksum;
  for (uint64_t at = 0; at < size; at += pieces.window.size()) {
    const auto piece =
        pieces.window.first(std::min(pieces.window.size(), size - at));
    RETURN_IF_ERROR(file_.Read(data_start_ + at, piece));
    checksum.Add(piece);
    RETURN_IF_ERROR(pieces.each(at, piece.size()));
  }
  uint64_t sum = 0;
  RETURN_IF_ERROR(file_.Read(data_start_ + size, BytesOf(sum)));
  if (sum == checksum.value()) return absl::OkStatus();
  return WrongBits("{} is damaged: its data does not match its checksum",
                   file_.name());
}

}  // namespace unstick
