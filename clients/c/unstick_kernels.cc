#include "clients/c/unstick_kernels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include "gpu/patch.h"
#include "gpu/tensors.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/pass.h"
#include "kernels/cpu/simd.h"
#include "model/fp8.h"

namespace unstick {
namespace {

static_assert(sizeof(StreamEntry) == 3 * sizeof(uint64_t));
static_assert(sizeof(Piece) == 7 * sizeof(uint64_t));
static_assert(sizeof(Tally) == 7 * sizeof(uint64_t));

thread_local std::string last_error;

template <typename Body>
int CodeOf(const Body& body) {
  const absl::Status status = body();
  last_error = MessageOf(status);
  return status.raw_code();
}

gpu::PlacedView ViewOf(const unstick_shard& shard) {
  const uint64_t rank = shard.view_rank;
  return {{static_cast<std::byte*>(shard.data),
           shard.element_size,
           shard.count,
           {shard.view, rank},
           {reinterpret_cast<const int64_t*>(shard.view + rank), rank}},
          static_cast<int>(shard.gpu),
          shard.stream};
}

std::vector<gpu::PlacedView> ViewsOf(const unstick_shard* shards,
                                     uint64_t count) {
  std::vector<gpu::PlacedView> views(count);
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

std::vector<std::vector<Strip>> StripsOf(const unstick_shard* shards,
                                         uint64_t count) {
  std::vector<std::vector<Strip>> strips(count);
  for (uint64_t i = 0; i < count; ++i) strips[i] = StripsOf(shards[i]);
  return strips;
}

absl::Status Store(const absl::StatusOr<std::vector<Digest>>& digests,
                   void* to) {
  if (digests.ok())
    std::ranges::copy(std::as_bytes(std::span(*digests)),
                      static_cast<std::byte*>(to));
  return digests.status();
}

absl::StatusOr<std::vector<Tally>> Round(std::span<const PassJob> jobs,
                                         Draw draw, int ordinal, bool count,
                                         int threads) {
  if (ordinal != gpu::kHost) {
    ASSIGN_OR_RETURN(gpu::Gpu * gpu, gpu::Gpu::Get(ordinal));
    return gpu->RunPass(jobs, draw, gpu::kWorkSeconds);
  }
  if (threads <= 0) threads = cpu::DefaultThreads();
  if (count) return cpu::RunPass(jobs, draw, threads);
  cpu::RoundOnly(jobs, draw, threads);
  return std::vector<Tally>();
}

void WidenInPlace(std::byte* data, uint64_t count, int exponent) {
  std::array<uint16_t, 256> values = {};
  for (uint32_t bits = 0; bits < values.size(); ++bits) {
    values[bits] = std::bit_cast<uint32_t>(Fp8ToFloat(bits, exponent)) >> 16;
  }
  // No value reaches the bytes that are still to be read.
  const std::byte* bytes = data + count;
  uint64_t at = 0;
  for (; at + 4 <= count; at += 4) {
    const auto four = LoadUnaligned<uint32_t>(bytes + at);
    StoreUnaligned(values[four & 0xFF] |
                       uint64_t{values[four >> 8 & 0xFF]} << 16 |
                       uint64_t{values[four >> 16 & 0xFF]} << 32 |
                       uint64_t{values[four >> 24]} << 48,
                   data + 2 * at);
  }
  for (; at < count; ++at) {
    StoreUnaligned(values[LoadUnaligned<uint8_t>(bytes + at)], data + 2 * at);
  }
}

}  // namespace
}  // namespace unstick

using namespace unstick;  // NOLINT(google-build-using-namespace)

// NOLINTBEGIN(readability-identifier-naming): C names.
int unstick_abi_version() { return 5; }

const char* unstick_last_error() { return last_error.c_str(); }

const char* unstick_cpu_target() {
  return cpu::PassesSelfCheck() ? cpu::SimdTarget() : nullptr;
}

int unstick_gpu_uuid(int ordinal, char uuid[64]) {
  return CodeOf([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const gpu::Card card, gpu::CardOf(ordinal));
    uuid[card.uuid.copy(uuid, 63)] = '\0';
    return absl::OkStatus();
  });
}

int unstick_gpu_of(const void* pointer, int* ordinal) {
  return CodeOf([&]() -> absl::Status {
    ASSIGN_OR_RETURN(*ordinal, gpu::OrdinalOfPointer(pointer));
    return absl::OkStatus();
  });
}

int unstick_import(int ordinal, int fd, uint64_t size, int writable,
                   void** handle, void** data) {
  return CodeOf([&]() -> absl::Status {
    ASSIGN_OR_RETURN(gpu::Gpu * gpu, gpu::Gpu::Get(ordinal));
    ASSIGN_OR_RETURN(auto memory, gpu->Import(fd, size, writable != 0));
    *data = memory->data();
    *handle = memory.release();
    return absl::OkStatus();
  });
}

void unstick_close(void* handle) { delete static_cast<gpu::Memory*>(handle); }

int unstick_await_streams(const unstick_shard* shards, uint64_t count,
                          double timeout) {
  return CodeOf(
      [&] { return gpu::AwaitStreams(ViewsOf(shards, count), timeout); });
}

int unstick_gather(const unstick_shard* shards, const uint64_t* entries,
                   uint64_t count, uint64_t offset, void* chunk, uint64_t size,
                   int ordinal) {
  const std::vector<ChunkPart> parts = PartsOfChunk(
      {reinterpret_cast<const StreamEntry*>(entries), count}, offset, size);
  std::vector<gpu::PlacedView> views;
  views.reserve(parts.size());
  for (const ChunkPart& part : parts)
    views.push_back(ViewOf(shards[part.entry]));
  return CodeOf([&] {
    return gpu::Gather(views, parts,
                       {{static_cast<std::byte*>(chunk), size}, ordinal});
  });
}

int unstick_scatter(const unstick_shard* shards, uint64_t count,
                    const uint64_t* pieces, uint64_t piece_count, void* buffer,
                    uint64_t size, int ordinal) {
  return CodeOf([&] {
    return gpu::Scatter(ViewsOf(shards, count),
                        {reinterpret_cast<const Piece*>(pieces), piece_count},
                        {{static_cast<std::byte*>(buffer), size}, ordinal});
  });
}

int unstick_patch(const unstick_shard* shards, uint64_t count,
                  const uint64_t* pieces, uint64_t piece_count,
                  const void* code, uint64_t size) {
  return CodeOf([&] {
    return gpu::Patch(ViewsOf(shards, count),
                      {reinterpret_cast<const Piece*>(pieces), piece_count},
                      {static_cast<const std::byte*>(code), size});
  });
}

int unstick_digest(const unstick_shard* shards, uint64_t count, void* digests) {
  return CodeOf([&] {
    return Store(gpu::Digests(ViewsOf(shards, count), StripsOf(shards, count)),
                 digests);
  });
}

int unstick_scatter_and_digest(const unstick_shard* shards, uint64_t count,
                               const uint64_t* pieces, uint64_t piece_count,
                               void* buffer, uint64_t size, int ordinal,
                               void* digests) {
  return CodeOf([&] {
    return Store(gpu::ScatterAndDigest(
                     ViewsOf(shards, count), StripsOf(shards, count),
                     {reinterpret_cast<const Piece*>(pieces), piece_count},
                     {{static_cast<std::byte*>(buffer), size}, ordinal}),
                 digests);
  });
}

int unstick_exponents(const unstick_shard* shards, uint64_t count,
                      int64_t* exponents) {
  const auto read = [&](size_t shard, FlatRange part, std::byte* to) {
    const gpu::PlacedView view = ViewOf(shards[shard]);
    const ChunkPart whole = {0, part, 0};
    return gpu::Gather({&view, 1}, {&whole, 1},
                       {{to, part.count * sizeof(float)}, gpu::kHost});
  };
  return CodeOf([&]() -> absl::Status {
    for (uint64_t i = 0; i < count; ++i) {
      const bool wide = shards[i].element_size == sizeof(float);
      ASSIGN_OR_RETURN(exponents[i],
                       ExponentOfShard(i, wide ? shards[i].count : 0, read));
    }
    return absl::OkStatus();
  });
}

int unstick_is_quantized(const char* name, uint64_t rank,
                         const char* const* patterns, uint64_t count) {
  return IsQuantized(WithoutWrappers(name), rank, /*tied=*/false,
                     Patterns(patterns, patterns + count))
             ? 1
             : 0;
}

void unstick_widen(const unstick_shard* shards, uint64_t count,
                   const int64_t* exponents) {
  uint64_t elements = 0;
  for (uint64_t i = 0; i < count; ++i) elements += shards[i].count;
  cpu::ParallelFor(count, elements, cpu::DefaultThreads(), [&](size_t i) {
    WidenInPlace(static_cast<std::byte*>(shards[i].data), shards[i].count,
                 static_cast<int>(exponents[i]));
  });
}

int unstick_round(const unstick_shard* masters,
                  const unstick_rounding* rounding, void* served,
                  const void* previous, uint64_t* tally, int threads) {
  const Draw draw =
      DrawForStep({rounding->seed, static_cast<Mode>(rounding->mode),
                   rounding->redraw_every},
                  rounding->step);
  const std::vector<PassJob> jobs = PackedJobs(
      {.rounded = true,
       .key = TensorKey(WithoutWrappers(rounding->name), rounding->seed),
       .source = static_cast<const std::byte*>(masters->data),
       .served = static_cast<std::byte*>(served),
       .previous = static_cast<const std::byte*>(previous),
       .fp8 = rounding->fp8 != 0,
       .exponent = static_cast<int16_t>(rounding->exponent)},
      StripsOf(*masters));
  return CodeOf([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const std::vector<Tally> parts,
                     Round(jobs, draw, static_cast<int>(masters->gpu),
                           tally != nullptr, threads));
    Tally total;
    for (const Tally& part : parts) total.Merge(part);
    if (tally != nullptr) std::memcpy(tally, &total, sizeof(total));
    return absl::OkStatus();
  });
}
// NOLINTEND(readability-identifier-naming)
