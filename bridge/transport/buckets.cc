#include "bridge/transport/buckets.h"

namespace unstick {
namespace {

template <typename SourceOf>
absl::StatusOr<std::vector<Digest>> Pass(Device& device,
                                         std::span<const Move> moves,
                                         const std::byte* from, std::byte* to,
                                         const SourceOf& source_of) {
  std::vector<PassJob> jobs;
  jobs.reserve(moves.size());
  for (const Move& move : moves) {
    const Piece source = source_of(move);
    jobs.push_back({.strip = move.strip,
                    .dtype = BitsOfSize(move.element_size),
                    .source = from + source.buffer_offset,
                    .source_stride = source.buffer_stride,
                    .served = to != nullptr ? to + move.bucket_offset : nullptr,
                    .served_stride = move.strip.length});
  }
  ASSIGN_OR_RETURN(const std::vector<Tally> tallies, device.RunPass(jobs, {}));
  std::vector<Digest> digests;
  digests.reserve(tallies.size());
  for (const Tally& tally : tallies) digests.push_back(tally.digest);
  return digests;
}

}  // namespace

absl::StatusOr<std::vector<Digest>> PackBucket(Device& device,
                                               std::span<const Move> moves,
                                               const std::byte* stored,
                                               std::byte* bucket) {
  return Pass(device, moves, stored, bucket,
              [](const Move& move) { return move.piece; });
}

absl::StatusOr<std::vector<Digest>> DigestBucket(Device& device,
                                                 std::span<const Move> moves,
                                                 const std::byte* bucket,
                                                 std::byte* copy) {
  return Pass(device, moves, bucket, copy,
              [](const Move& move) { return PieceInBucket(move, 0); });
}

void AddBySlice(std::span<const Move> moves, std::span<const Digest> digests,
                std::span<Digest> sums) {
  for (size_t i = 0; i < moves.size(); ++i)
    sums[moves[i].piece.slice].Add(digests[i].value());
}

}  // namespace unstick
