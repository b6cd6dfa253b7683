// The double's streams, events and copies.
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#include "tests/gpu_double/double.h"

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names.
struct CUstream_st {
  CUdevice ordinal = 0;
  std::deque<unstick::gpu_double::Work> queue = {};
  uint64_t finished = 0;
};

struct CUevent_st {
  CUdevice ordinal = 0;
  CUstream stream = nullptr;
  uint64_t position = 0;
  bool queried = false;
};

namespace unstick::gpu_double {
namespace {

CUstream Resolve(CUstream stream) {
  static auto* const defaults = new CUstream_st[kGpus];
  const CUdevice ordinal = CurrentOrdinal();
  if (stream == nullptr || stream == CU_STREAM_LEGACY) {
    defaults[ordinal].ordinal = ordinal;
    return &defaults[ordinal];
  }
  Require(stream->ordinal == ordinal, "use a stream in its own context");
  return stream;
}

bool RunUpTo(CUstream stream, uint64_t position) {
  while (stream->finished < position && stream->queue.front()()) {
    stream->queue.pop_front();
    ++stream->finished;
  }
  return stream->finished >= position;
}

uint64_t EndOf(CUstream stream) {
  return stream->finished + stream->queue.size();
}

// A copy to or from pageable memory has read or written it when it returns.
void Copy(const CUDA_MEMCPY2D& copy, CUstream stream) {
  const bool to_gpu = copy.dstMemoryType == CU_MEMORYTYPE_DEVICE;
  const void* host = to_gpu ? copy.srcHost : copy.dstHost;
  Require(!IsDeviceAddress(host),
          "a host pointer must not be a device address");
  const auto span = [copy](size_t pitch) {
    return (copy.Height - 1) * pitch + copy.WidthInBytes;
  };
  std::vector<std::byte> staged;
  if (to_gpu && !IsPinned(host)) {
    const auto* bytes = static_cast<const std::byte*>(host);
    staged.assign(bytes, bytes + span(copy.srcPitch));
  }
  Enqueue(stream, [=, gpu = CurrentOrdinal(), staged = std::move(staged)] {
    const auto* from = static_cast<const std::byte*>(copy.srcHost);
    auto* to = static_cast<std::byte*>(copy.dstHost);
    if (!staged.empty()) from = staged.data();
    if (to_gpu) {
      to = Translate(gpu, AsPointer(copy.dstDevice), span(copy.dstPitch), true);
    } else {
      from =
          Translate(gpu, AsPointer(copy.srcDevice), span(copy.srcPitch), false);
    }
    for (size_t row = 0; row < copy.Height; ++row) {
      std::memcpy(to + row * copy.dstPitch, from + row * copy.srcPitch,
                  copy.WidthInBytes);
    }
    return true;
  });
  if (!to_gpu && !IsPinned(host)) cuStreamSynchronize(stream);
}

}  // namespace

void Enqueue(CUstream stream, Work work) {
  Resolve(stream)->queue.push_back(std::move(work));
}

extern "C" {

CUresult cuStreamCreate(CUstream* phStream, unsigned int Flags) {
  DOUBLE_CALL("cuStreamCreate");
  Require(Flags == CU_STREAM_NON_BLOCKING,
          "the double has only non-blocking streams");
  *phStream = new CUstream_st{CurrentOrdinal()};
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream hStream) {
  const auto lock = Lock();
  CUstream stream = Resolve(hStream);
  Require(RunUpTo(stream, EndOf(stream)),
          "never wait without a deadline for work that may hang");
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* phEvent, unsigned int /*Flags*/) {
  DOUBLE_CALL("cuEventCreate");
  *phEvent = new CUevent_st{CurrentOrdinal()};
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent) {
  delete hEvent;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
  DOUBLE_CALL("cuEventRecord");
  CUstream stream = Resolve(hStream);
  Require(stream->ordinal == hEvent->ordinal,
          "an event and its stream share a context");
  if (fault.hang) Enqueue(stream, [] { return false; });
  *hEvent = {hEvent->ordinal, stream, EndOf(stream)};
  return CUDA_SUCCESS;
}

// Work is never finished at the first time of asking.
CUresult cuEventQuery(CUevent hEvent) {
  DOUBLE_CALL("cuEventQuery");
  Require(hEvent->stream != nullptr, "record an event before waiting for it");
  const bool finished = std::exchange(hEvent->queried, true)
                            ? RunUpTo(hEvent->stream, hEvent->position)
                            : hEvent->stream->finished >= hEvent->position;
  return finished ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* pCopy, CUstream hStream) {
  DOUBLE_CALL("cuMemcpy2DAsync");
  Require(pCopy->srcMemoryType + pCopy->dstMemoryType ==
              CU_MEMORYTYPE_HOST + CU_MEMORYTYPE_DEVICE,
          "the double copies between the host and the device");
  for (size_t pitch : {pCopy->srcPitch, pCopy->dstPitch}) {
    Require(pitch >= pCopy->WidthInBytes && pitch <= INT32_MAX,
            "a pitch holds a row, and is not huge");
  }
  Copy(*pCopy, hStream);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void* srcHost,
                           size_t ByteCount, CUstream hStream) {
  DOUBLE_CALL("cuMemcpyHtoDAsync");
  CUDA_MEMCPY2D copy = {};
  copy.srcHost = srcHost;
  copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
  copy.dstDevice = dstDevice;
  copy.WidthInBytes = ByteCount;
  copy.Height = 1;
  Copy(copy, hStream);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice,
                           size_t ByteCount, CUstream hStream) {
  DOUBLE_CALL("cuMemcpyDtoDAsync");
  Enqueue(hStream, [=, gpu = CurrentOrdinal()] {
    std::memcpy(Translate(gpu, AsPointer(dstDevice), ByteCount, true),
                Translate(gpu, AsPointer(srcDevice), ByteCount, false),
                ByteCount);
    return true;
  });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* dstHost, CUdeviceptr srcDevice,
                           size_t ByteCount, CUstream hStream) {
  DOUBLE_CALL("cuMemcpyDtoHAsync");
  CUDA_MEMCPY2D copy = {};
  copy.srcDevice = srcDevice;
  copy.dstHost = dstHost;
  copy.WidthInBytes = ByteCount;
  copy.Height = 1;
  Copy(copy, hStream);
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace unstick::gpu_double
// NOLINTEND(readability-identifier-naming)
