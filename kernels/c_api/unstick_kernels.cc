#include "kernels/c_api/unstick_kernels.h"

#include <cstring>
#include <span>
#include <vector>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/pass.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/view.h"

namespace unstick {
namespace {

static_assert(sizeof(StreamEntry) == 3 * sizeof(uint64_t));
static_assert(sizeof(Piece) == 7 * sizeof(uint64_t));
static_assert(sizeof(Tally) == 7 * sizeof(uint64_t));

int Threads(int asked) { return asked > 0 ? asked : cpu::DefaultThreads(); }

cpu::View ViewOf(const unstick_shard& shard) {
  const uint64_t rank = shard.view_rank;
  return {static_cast<std::byte*>(shard.data),
          shard.element_size,
          shard.count,
          {shard.view, rank},
          {reinterpret_cast<const int64_t*>(shard.view + rank), rank}};
}

std::vector<cpu::View> ViewsOf(const unstick_shard* shards, uint64_t count) {
  std::vector<cpu::View> views(count);
  for (uint64_t i = 0; i < count; ++i) views[i] = ViewOf(shards[i]);
  return views;
}

std::vector<Strip> StripsOf(const unstick_shard& shard) {
  const uint64_t rank = shard.box_rank;
  if (rank == 0) return Strips({}, FlatRange{shard.start, shard.count});
  const auto numbers = [&](uint64_t i) {
    return Shape(shard.box + i * rank, shard.box + (i + 1) * rank);
  };
  return Strips(numbers(0), Box{numbers(1), numbers(2)});
}

}  // namespace
}  // namespace unstick

// NOLINTBEGIN(readability-identifier-naming): C names.
int unstick_abi_version() { return 1; }

const char* unstick_cpu_target() {
  return unstick::cpu::PassesSelfCheck() ? unstick::cpu::SimdTarget() : nullptr;
}

void unstick_gather(const unstick_shard* shards, const uint64_t* entries,
                    uint64_t count, uint64_t offset, void* chunk,
                    uint64_t size) {
  const std::span stream(reinterpret_cast<const unstick::StreamEntry*>(entries),
                         count);
  for (const auto& part : unstick::PartsOfChunk(stream, offset, size)) {
    unstick::cpu::ReadView(unstick::ViewOf(shards[part.entry]), part.elements,
                           static_cast<std::byte*>(chunk) + part.chunk_offset);
  }
}

int unstick_scatter(const unstick_shard* shards, uint64_t count,
                    const uint64_t* pieces, uint64_t piece_count,
                    const void* buffer, uint64_t size, int threads) {
  return static_cast<int>(unstick::cpu::Scatter(
      unstick::ViewsOf(shards, count),
      {reinterpret_cast<const unstick::Piece*>(pieces), piece_count},
      {static_cast<const std::byte*>(buffer), size},
      unstick::Threads(threads)));
}

void unstick_digest(const unstick_shard* shards, uint64_t count, void* digests,
                    int threads) {
  std::vector<std::vector<unstick::Strip>> strips(count);
  for (uint64_t i = 0; i < count; ++i) strips[i] = unstick::StripsOf(shards[i]);
  const auto result = unstick::cpu::DigestViews(
      unstick::ViewsOf(shards, count), strips, unstick::Threads(threads));
  if (count > 0) std::memcpy(digests, result.data(), count * sizeof(result[0]));
}

void unstick_round(const unstick_shard* masters,
                   const unstick_rounding* rounding, void* served,
                   const void* previous, uint64_t* tally, int threads) {
  const unstick::Draw draw = unstick::DrawForStep(
      {rounding->seed, static_cast<unstick::Mode>(rounding->mode),
       rounding->redraw_every},
      rounding->step);
  const std::vector<unstick::PassJob> jobs = unstick::PackedJobs(
      {.rounded = true,
       .key = unstick::TensorKey(unstick::WithoutWrappers(rounding->name),
                                 rounding->seed),
       .source = static_cast<const std::byte*>(masters->data),
       .served = static_cast<std::byte*>(served),
       .previous = static_cast<const std::byte*>(previous)},
      unstick::StripsOf(*masters));
  threads = unstick::Threads(threads);
  if (tally == nullptr) return unstick::cpu::RoundOnly(jobs, draw, threads);
  unstick::Tally total;
  for (const auto& part : unstick::cpu::RunPass(jobs, draw, threads)) {
    total.Merge(part);
  }
  std::memcpy(tally, &total, sizeof(total));
}
// NOLINTEND(readability-identifier-naming)
