#include "gpu/cuda/launcher.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/cuda/copy_body.h"
#include "kernels/cuda/pass_body.h"

// The fat binary, which the build generates.
extern "C" const uint64_t unstick_kernel_image[];

namespace unstick::gpu {

absl::StatusOr<std::unique_ptr<PinnedPages>> PinnedPages::Create(
    const Context& context, uint64_t size) {
  auto pages = std::make_unique<PinnedPages>();
  ASSIGN_OR_RETURN(pages->host, Mapping::Anonymous(size));
  ASSIGN_OR_RETURN(pages->pinned, PinMemory(context, pages->host.bytes()));
  return pages;
}

absl::StatusOr<std::unique_ptr<Launcher>> Launcher::Load(
    const Context& context) {
  std::unique_ptr<Launcher> self(new Launcher(context));
  CUmodule module = nullptr;
  RETURN_IF_ERROR(
      WithContext("cannot load the kernels",
                  CUDA_CALL(cuModuleLoadData, &module, unstick_kernel_image)));
  RETURN_IF_ERROR(
      CUDA_CALL(cuModuleGetFunction, &self->pass_, module, cuda::kPassKernel));
  RETURN_IF_ERROR(
      CUDA_CALL(cuModuleGetFunction, &self->copy_, module, cuda::kCopyKernel));
  RETURN_IF_ERROR(CUDA_CALL(cuModuleGetFunction, &self->gather_, module,
                            cuda::kGatherKernel));
  return self;
}

absl::Status Launcher::MakeRoom(uint64_t bytes) {
  if (device_table_ != nullptr && host_table_->pinned->size() >= bytes) {
    return absl::OkStatus();
  }
  bytes = std::bit_ceil(std::max<uint64_t>(bytes, 1 << 20));
  device_table_ = nullptr;
  ASSIGN_OR_RETURN(host_table_, PinnedPages::Create(context_, bytes));
  ASSIGN_OR_RETURN(device_table_, AllocateMemory(context_, bytes));
  return absl::OkStatus();
}

template <typename Job>
absl::Status Launcher::Enqueue(CUfunction kernel, std::span<const Job> jobs,
                               uint64_t (*tiles_of)(const Job&), Draw draw,
                               size_t tallies, std::span<const uint32_t> picks,
                               CUstream stream) {
  const std::vector<uint64_t> first = cuda::FirstTiles(jobs, tiles_of);
  if (first.back() > INT32_MAX) return Invalid("too much for one launch");
  const uint64_t picks_at = tallies * sizeof(Tally);
  const uint64_t jobs_at = RoundUp(picks_at + picks.size_bytes(), alignof(Job));
  const uint64_t first_at = jobs_at + jobs.size_bytes();
  const uint64_t size = first_at + first.size() * sizeof(uint64_t);
  RETURN_IF_ERROR(MakeRoom(size));
  std::byte* host = host_table_->host.bytes().data();
  std::uninitialized_fill_n(reinterpret_cast<Tally*>(host), tallies, Tally{});
  std::ranges::copy(std::as_bytes(picks), host + picks_at);
  std::ranges::copy(std::as_bytes(jobs), host + jobs_at);
  std::memcpy(host + first_at, first.data(), size - first_at);

  std::byte* table = device_table_->data();
  cuda::Launch<Job> launch = {
      reinterpret_cast<const Job*>(table + jobs_at), jobs.size(),
      reinterpret_cast<const uint64_t*>(table + first_at), draw,
      reinterpret_cast<Tally*>(table)};
  void* parameters[] = {&launch};
  RETURN_IF_ERROR(
      CUDA_CALL(cuMemcpyHtoDAsync, AddressOf(table), host, size, stream));
  if (first.back() == 0) return absl::OkStatus();
  return CUDA_CALL(cuLaunchKernel, kernel, first.back(), 1, 1,
                   cuda::kThreadsPerTile, 1, 1, 0, stream, parameters, nullptr);
}

absl::Status Launcher::EnqueuePass(std::span<const PassJob> jobs, Draw draw,
                                   const std::byte* chunk,
                                   std::span<const uint32_t> picks,
                                   CUstream stream) {
  RETURN_IF_ERROR(
      Enqueue(pass_, jobs, cuda::PassTiles, draw, jobs.size(), picks, stream));
  std::byte* table = device_table_->data();
  const uint64_t picks_at = jobs.size() * sizeof(Tally);
  if (!picks.empty()) {
    cuda::Gathering launch = {
        chunk, reinterpret_cast<uint32_t*>(table + picks_at), picks.size()};
    void* parameters[] = {&launch};
    RETURN_IF_ERROR(CUDA_CALL(
        cuLaunchKernel, gather_, CeilDiv(picks.size(), cuda::kThreadsPerTile),
        1, 1, cuda::kThreadsPerTile, 1, 1, 0, stream, parameters, nullptr));
  }
  const uint64_t size = picks_at + picks.size_bytes();
  if (size == 0) return absl::OkStatus();
  return CUDA_CALL(cuMemcpyDtoHAsync, host_table_->host.bytes().data(),
                   AddressOf(table), size, stream);
}

std::vector<Tally> Launcher::Results(size_t jobs,
                                     std::span<uint32_t> picks) const {
  const auto* first =
      reinterpret_cast<const Tally*>(host_table_->host.bytes().data());
  std::copy_n(reinterpret_cast<const uint32_t*>(first + jobs), picks.size(),
              picks.begin());
  return {first, first + jobs};
}

absl::Status Launcher::EnqueueCopy(std::span<const CopyJob> jobs,
                                   CUstream stream) {
  return Enqueue(copy_, jobs, cuda::CopyTiles, {}, 0, {}, stream);
}

absl::Status EnqueueTransfer(const CopyJob& job, Direction direction,
                             CUstream stream) {
  const bool to_gpu = direction == Direction::kToGpu;
  const auto usable = [&](int64_t pitch) {
    return pitch >= static_cast<int64_t>(job.width) && pitch < INT32_MAX;
  };
  if (job.rows > 1 && usable(job.from_pitch) && usable(job.to_pitch)) {
    CUDA_MEMCPY2D copy = {};
    copy.srcMemoryType = to_gpu ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    copy.srcHost = job.from;
    copy.srcDevice = AddressOf(job.from);
    copy.srcPitch = job.from_pitch;
    copy.dstMemoryType = to_gpu ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    copy.dstHost = job.to;
    copy.dstDevice = AddressOf(job.to);
    copy.dstPitch = job.to_pitch;
    copy.WidthInBytes = job.width;
    copy.Height = job.rows;
    return CUDA_CALL(cuMemcpy2DAsync, &copy, stream);
  }
  for (int64_t row = 0; row < static_cast<int64_t>(job.rows); ++row) {
    const std::byte* from = job.from + row * job.from_pitch;
    std::byte* to = job.to + row * job.to_pitch;
    RETURN_IF_ERROR(to_gpu ? CUDA_CALL(cuMemcpyHtoDAsync, AddressOf(to), from,
                                       job.width, stream)
                           : CUDA_CALL(cuMemcpyDtoHAsync, to, AddressOf(from),
                                       job.width, stream));
  }
  return absl::OkStatus();
}

}  // namespace unstick::gpu
