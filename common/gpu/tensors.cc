#include "gpu/tensors.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "gpu/copies.h"
#include "kernels/cpu/parallel.h"

namespace unstick::gpu {
namespace {

// By the place of the views. The buffer is the copies' other end.
using Copies = std::map<int, std::vector<CopyJob>>;

absl::Status RunCopies(const Copies& copies, int buffer, bool into_buffer) {
  for (const auto& [place, jobs] : copies) {
    if (place != kHost && buffer != kHost && place != buffer) {
      return Internal("a tensor on cuda:{} met a buffer on cuda:{}", place,
                      buffer);
    }
    Direction direction = Direction::kOnGpu;
    if (place != buffer) {
      const int target = into_buffer ? buffer : place;
      direction = target == kHost ? Direction::kToHost : Direction::kToGpu;
    }
    ASSIGN_OR_RETURN(Gpu * gpu, Gpu::Get(std::max(place, buffer)));
    RETURN_IF_ERROR(gpu->Copy(jobs, direction, kWorkSeconds));
  }
  return absl::OkStatus();
}

absl::Status CheckPieces(std::span<const PlacedView> views,
                         std::span<const Piece> pieces, PlacedBuffer buffer) {
  for (const Piece& piece : pieces) {
    if (piece.slice >= views.size() ||
        !PieceFits(piece, buffer.bytes.size(), views[piece.slice].view.count,
                   views[piece.slice].view.element_size))
      return Internal("the sidecar sent a piece that is out of bounds");
  }
  return absl::OkStatus();
}

// A view on a GPU is null here, and counts as empty.
std::vector<cpu::View> HostViews(std::span<const PlacedView> views) {
  std::vector<cpu::View> host(views.size());
  for (size_t i = 0; i < views.size(); ++i) {
    if (views[i].gpu == kHost) host[i] = views[i].view;
  }
  return host;
}

// Digests one GPU's views. Those with strides are packed first, a little at a
// time, since an engine leaves little memory free.
class GpuDigests {
 public:
  GpuDigests(Gpu& gpu, std::span<Digest> digests)
      : gpu_(gpu), digests_(digests) {}

  absl::Status Add(size_t index, const cpu::View& view,
                   std::span<const Strip> strips) {
    if (view.extents.empty()) {
      AddJobs(index, view.data, view.element_size, strips);
      return absl::OkStatus();
    }
    if (scratch_ == nullptr) {
      ASSIGN_OR_RETURN(scratch_, gpu_.Allocate(kScratchBytes));
    }
    absl::Status status;
    uint64_t done = 0;
    for (const Strip& strip : strips) {
      cpu::ForEachTask(
          strip.rows, strip.length,
          [&](uint64_t row, uint64_t rows, uint64_t column, uint64_t length) {
            const Strip part = {strip.first + row * strip.stride + column,
                                length, rows, strip.stride};
            const uint64_t bytes =
                RoundUp(part.count() * view.element_size, 16);
            if (used_ + bytes > kScratchBytes) status.Update(Flush());
            std::byte* packed =
                scratch_->data() + std::exchange(used_, used_ + bytes);
            AddReads(view, {done, part.count()}, packed, copies_);
            AddJobs(index, packed, view.element_size, {&part, 1});
            done += part.count();
          });
    }
    return status;
  }

  absl::Status Flush() {
    used_ = 0;
    const auto copies = std::exchange(copies_, {});
    const auto jobs = std::exchange(jobs_, {});
    const auto views = std::exchange(views_, {});
    if (!copies.empty())
      RETURN_IF_ERROR(gpu_.Copy(copies, Direction::kOnGpu, kWorkSeconds));
    ASSIGN_OR_RETURN(const auto tallies, gpu_.RunPass(jobs, {}, kWorkSeconds));
    for (size_t i = 0; i < tallies.size(); ++i) {
      digests_[views[i]].Add(tallies[i].digest.value());
    }
    return absl::OkStatus();
  }

 private:
  static constexpr uint64_t kScratchBytes = uint64_t{16} << 20;

  void AddJobs(size_t index, const std::byte* packed, uint64_t element_size,
               std::span<const Strip> strips) {
    for (const PassJob& job : PackedJobs(
             {.dtype = BitsOfSize(element_size), .source = packed}, strips)) {
      jobs_.push_back(job);
      views_.push_back(index);
    }
  }

  Gpu& gpu_;
  std::span<Digest> digests_;
  std::unique_ptr<Memory> scratch_;
  uint64_t used_ = 0;
  std::vector<CopyJob> copies_;
  std::vector<PassJob> jobs_;
  std::vector<size_t> views_;  // Of each job.
};

}  // namespace

absl::Status AwaitStreams(std::span<const PlacedView> views, double timeout) {
  std::set<std::pair<int, Stream>> streams;
  std::vector<const void*> on_host;
  std::vector<Stream> of_host;
  for (const PlacedView& view : views) {
    if (view.gpu != kHost) {
      streams.emplace(view.gpu, view.stream);
    } else if (view.view.count > 0) {
      on_host.push_back(view.view.data);
      of_host.push_back(view.stream);
    }
  }
  // A copy to or from pinned memory may still be under way.
  const std::vector<int> pinned_for = PinnedFor(on_host);
  for (size_t i = 0; i < on_host.size(); ++i) {
    if (pinned_for[i] != kHost) streams.emplace(pinned_for[i], of_host[i]);
  }
  for (const auto& [ordinal, stream] : streams) {
    ASSIGN_OR_RETURN(Gpu * gpu, Gpu::Get(ordinal));
    RETURN_IF_ERROR(gpu->AwaitStream(stream, timeout));
  }
  return absl::OkStatus();
}

absl::Status Gather(std::span<const PlacedView> views,
                    std::span<const ChunkPart> parts, PlacedBuffer chunk) {
  Copies copies;
  for (size_t i = 0; i < parts.size(); ++i) {
    std::byte* to = chunk.bytes.data() + parts[i].chunk_offset;
    if (views[i].gpu == kHost && chunk.gpu == kHost) {
      cpu::ReadView(views[i].view, parts[i].elements, to);
    } else {
      AddReads(views[i].view, parts[i].elements, to, copies[views[i].gpu]);
    }
  }
  return RunCopies(copies, chunk.gpu, /*into_buffer=*/true);
}

absl::Status Scatter(std::span<const PlacedView> views,
                     std::span<const Piece> pieces, PlacedBuffer buffer) {
  RETURN_IF_ERROR(CheckPieces(views, pieces, buffer));
  std::vector<Piece> on_host;
  Copies copies;
  for (const Piece& piece : pieces) {
    const PlacedView* to = &views[piece.slice];
    if (to->gpu == kHost && buffer.gpu == kHost) {
      on_host.push_back(piece);
    } else {
      AddWrites(to->view, piece, buffer.bytes.data(), copies[to->gpu]);
    }
  }
  cpu::Scatter(HostViews(views), on_host, buffer.bytes, cpu::DefaultThreads());
  return RunCopies(copies, buffer.gpu, /*into_buffer=*/false);
}

absl::StatusOr<std::vector<Digest>> Digests(
    std::span<const PlacedView> views,
    std::span<const std::vector<Strip>> strips) {
  std::vector<Digest> digests =
      cpu::DigestViews(HostViews(views), strips, cpu::DefaultThreads());
  std::map<int, GpuDigests> on_gpus;
  for (size_t i = 0; i < views.size(); ++i) {
    if (views[i].gpu == kHost) continue;
    ASSIGN_OR_RETURN(Gpu * gpu, Gpu::Get(views[i].gpu));
    GpuDigests& there =
        on_gpus.try_emplace(views[i].gpu, *gpu, digests).first->second;
    RETURN_IF_ERROR(there.Add(i, views[i].view, strips[i]));
  }
  for (auto& [ordinal, there] : on_gpus) RETURN_IF_ERROR(there.Flush());
  return digests;
}

absl::StatusOr<std::vector<Digest>> ScatterAndDigest(
    std::span<const PlacedView> views,
    std::span<const std::vector<Strip>> strips, std::span<const Piece> pieces,
    PlacedBuffer buffer) {
  const auto on_gpu = [](const PlacedView& view) { return view.gpu != kHost; };
  if (buffer.gpu != kHost || std::ranges::any_of(views, on_gpu)) {
    RETURN_IF_ERROR(Scatter(views, pieces, buffer));
    return Digests(views, strips);
  }
  RETURN_IF_ERROR(CheckPieces(views, pieces, buffer));
  return cpu::ScatterAndDigest(HostViews(views), strips, pieces, buffer.bytes,
                               cpu::DefaultThreads());
}

}  // namespace unstick::gpu
