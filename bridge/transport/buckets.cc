#include "bridge/transport/buckets.h"

#include "proto/convert_cluster.h"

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

v1::Fetch FetchOf(const Bucket& bucket, const std::string& holder,
                  const std::string& run, uint64_t draft) {
  v1::Fetch fetch;
  fetch.set_holder(holder);
  fetch.set_run(run);
  fetch.set_draft(draft);
  fetch.set_size(bucket.size);
  for (const Move& move : bucket.moves) *fetch.add_moves() = ToProto(move);
  return fetch;
}

}  // namespace unstick
