// The double's launches. It runs the real kernels' thread blocks on the host.
#include <algorithm>
#include <cstring>
#include <list>
#include <string_view>

#include "kernels/cuda/copy_body.h"
#include "kernels/cuda/pass_body.h"
#include "tests/gpu_double/double.h"

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names.
struct CUmod_st {
  CUdevice ordinal;
  std::string_view image;
};

struct CUfunc_st {
  CUdevice ordinal;
  void (*launch)(const void* parameter, uint64_t tiles,
                 unstick::gpu_double::Fault fault, CUstream stream);
};

namespace unstick::gpu_double {
namespace {

// `rows` runs of `width` bytes, `pitch` apart.
template <typename T>
T* Rows(CUdevice gpu, T* first, uint64_t width, uint64_t rows, int64_t pitch) {
  if (first == nullptr || width * rows == 0) return first;
  const int64_t last = static_cast<int64_t>(rows - 1) * pitch;
  const int64_t lowest = std::min<int64_t>(last, 0);
  const auto* start = reinterpret_cast<const std::byte*>(first) + lowest;
  return reinterpret_cast<T*>(
      Translate(gpu, start, std::abs(last) + width, !std::is_const_v<T>) -
      lowest);
}

void RunTile(CUdevice gpu, const cuda::Launch<PassJob>& launch, PassJob job,
             uint64_t index, uint64_t tile) {
  static constexpr LaneWeights kTable;
  const auto rows = [&](auto* first, uint64_t size, uint64_t stride) {
    return Rows(gpu, first, job.strip.length * size, job.strip.rows,
                static_cast<int64_t>(stride * size));
  };
  job.source = rows(job.source, SizeOf(job.dtype), job.source_stride);
  job.served = rows(job.served, ServedSize(job), job.served_stride);
  job.previous = rows(job.previous, ServedSize(job), job.served_stride);
  Tally* total = Rows(gpu, launch.tallies + index, sizeof(Tally), 1, 0);
  static cuda::PassScratch scratch;  // With what the last block left.
  cuda::PassBlock({job, tile, total}, launch.draw, kTable, scratch);
}

void RunTile(CUdevice gpu, const cuda::Launch<CopyJob>& /*launch*/, CopyJob job,
             uint64_t /*index*/, uint64_t tile) {
  const uint64_t unit = cuda::UnitOf(job);
  job.from = Rows(gpu, job.from, job.width, job.rows, job.from_pitch);
  job.to = Rows(gpu, job.to, job.width, job.rows, job.to_pitch);
  Require(cuda::UnitOf(job) == unit, "the double keeps alignments");
  for (uint32_t thread = 0; thread < cuda::kThreadsPerTile; ++thread) {
    cuda::CopyBody(job, tile, thread);
  }
}

template <typename Job>
void Launch(const void* parameter, uint64_t tiles, Fault fault,
            CUstream stream) {
  auto launch = *static_cast<const cuda::Launch<Job>*>(parameter);
  if (fault.corrupt) ++launch.draw.tick;
  Enqueue(stream, [=, gpu = CurrentOrdinal()] {
    if (fault.hang) return false;
    const Job* jobs =
        Rows(gpu, launch.jobs, sizeof(Job) * launch.job_count, 1, 0);
    const uint64_t* first =
        Rows(gpu, launch.first_tiles, 8 * (launch.job_count + 1), 1, 0);
    for (uint64_t tile = tiles; tile-- > 0;) {
      const uint64_t index = cuda::JobOfTile(first, launch.job_count, tile);
      RunTile(gpu, launch, jobs[index], index, tile - first[index]);
    }
    return true;
  });
}

void LaunchGather(const void* parameter, uint64_t tiles, Fault fault,
                  CUstream stream) {
  const auto given = *static_cast<const cuda::Gathering*>(parameter);
  Enqueue(stream, [=, gpu = CurrentOrdinal()] {
    if (fault.hang) return false;
    cuda::Gathering launch = given;
    launch.picks = Rows(gpu, given.picks, 4 * given.count, 1, 0);
    const uint32_t last =
        *std::max_element(launch.picks, launch.picks + launch.count);
    launch.chunk = Rows(gpu, given.chunk, last + (last % 2 == 0 ? 4 : 1), 1, 0);
    for (uint64_t tile = tiles; tile-- > 0;) {
      for (uint32_t thread = 0; thread < cuda::kThreadsPerTile; ++thread) {
        cuda::GatherBody(launch, tile, thread);
      }
    }
    return true;
  });
}

}  // namespace

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  DOUBLE_CALL("cuModuleLoadData");
  struct Header {
    uint32_t magic;
    uint16_t version, header_size;
    uint64_t size;
  };
  const auto* header = static_cast<const Header*>(image);
  Require(header->magic == 0xBA55ED50 &&
              reinterpret_cast<uintptr_t>(image) % 8 == 0,
          "load an aligned fat binary");
  // As in the driver, a module that is never unloaded lasts to the end.
  static auto* const modules = new std::list<CUmod_st>();
  modules->push_back(
      {CurrentOrdinal(),
       {static_cast<const char*>(image), header->header_size + header->size}});
  *module = &modules->back();
  // CUDA 13 writes PTX 9, and CUDA 12 PTX 8. A driver loads neither machine
  // code nor PTX from a later major release.
  const std::string_view code = modules->back().image;
  const size_t ptx = code.find(".version ");
  Require(ptx != std::string_view::npos, "the fat binary has its PTX as text");
  int driver = 0;
  cuDriverGetVersion(&driver);
  if (code[ptx + 9] - '0' + 4 > driver / 1000) return CUDA_ERROR_INVALID_IMAGE;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule hmod,
                             const char* name) {
  DOUBLE_CALL("cuModuleGetFunction");
  // Its section in the real machine code.
  const std::string section = std::string(".text.") + name + '\0';
  if (hmod->image.find(section) == std::string_view::npos)
    return CUDA_ERROR_NOT_FOUND;
  auto* launch = &LaunchGather;
  if (std::strcmp(name, cuda::kPassKernel) == 0) launch = &Launch<PassJob>;
  if (std::strcmp(name, cuda::kCopyKernel) == 0) launch = &Launch<CopyJob>;
  *hfunc = new CUfunc_st{hmod->ordinal, launch};
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction f, unsigned int gridDimX,
                        unsigned int gridDimY, unsigned int gridDimZ,
                        unsigned int blockDimX, unsigned int blockDimY,
                        unsigned int blockDimZ, unsigned int sharedMemBytes,
                        CUstream hStream, void** kernelParams, void** extra) {
  DOUBLE_CALL("cuLaunchKernel");
  Require(f->ordinal == CurrentOrdinal(), "launch a kernel in its own context");
  Require(gridDimX > 0 && gridDimX <= INT32_MAX &&
              blockDimX == cuda::kThreadsPerTile &&
              gridDimY * gridDimZ * blockDimY * blockDimZ == 1 &&
              sharedMemBytes == 0 && extra == nullptr,
          "launch with the shape that the kernel was written for");
  f->launch(kernelParams[0], gridDimX, fault, hStream);
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace unstick::gpu_double
// NOLINTEND(readability-identifier-naming)
