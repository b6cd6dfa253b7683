#include "kernels/cpu/view.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/core/pass.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/simd.h"

namespace unstick::cpu {
namespace {

template <size_t kSize>
void CopyEach(std::byte* to, int64_t to_stride, const std::byte* from,
              int64_t from_stride, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride, from + i * from_stride, kSize);
  }
}

void CopyStrided(std::byte* to, int64_t to_stride, const std::byte* from,
                 int64_t from_stride, int64_t count, int64_t size) {
  if (to_stride == size && from_stride == size) {
    std::memcpy(to, from, count * size);
  } else if (size == 8) {
    CopyEach<8>(to, to_stride, from, from_stride, count);
  } else if (size == 4) {
    CopyEach<4>(to, to_stride, from, from_stride, count);
  } else if (size == 2) {
    CopyEach<2>(to, to_stride, from, from_stride, count);
  } else {
    CopyEach<1>(to, to_stride, from, from_stride, count);
  }
}

// Walks the innermost dimension: visit(address, stride, bytes before, count,
// element size).
template <typename Visit>
void ForEachRow(const View& view, FlatRange part, const Visit& visit) {
  const auto size = static_cast<int64_t>(view.element_size);
  for (uint64_t done = 0; done < part.count;) {
    uint64_t rest = part.start + done;
    uint64_t count = part.count - done;
    int64_t offset = static_cast<int64_t>(rest) * size;
    int64_t stride = size;
    if (!view.extents.empty()) {
      count = std::min(count, view.extents.back() - rest % view.extents.back());
      stride = view.strides.back();
      offset = 0;
      for (size_t d = view.extents.size(); d-- > 0; rest /= view.extents[d]) {
        offset +=
            static_cast<int64_t>(rest % view.extents[d]) * view.strides[d];
      }
    }
    visit(view.data + offset, stride, done * view.element_size,
          static_cast<int64_t>(count), size);
    done += count;
  }
}

// For each view, whether it is one strip of its tensor, which the pieces fill
// from end to end, and no other view has any of its bytes.
std::vector<bool> WrittenOnce(std::span<const View> views,
                              std::span<const std::vector<Strip>> strips,
                              std::span<const Piece> pieces) {
  std::vector<bool> once(views.size());
  std::vector<std::pair<const std::byte*, const std::byte*>> spans;
  spans.reserve(views.size());
  for (const View& view : views) {
    if (view.count == 0) continue;
    if (!view.extents.empty()) return once;
    spans.emplace_back(view.data, view.data + view.count * view.element_size);
  }
  std::ranges::sort(spans);
  const auto overlap = [](const auto& a, const auto& b) {
    return a.second > b.first;
  };
  if (std::ranges::adjacent_find(spans, overlap) != spans.end()) return once;

  constexpr uint64_t kOutOfOrder = ~uint64_t{0};
  std::vector<uint64_t> filled(views.size());
  for (const Piece& piece : pieces) {
    uint64_t& end = filled[piece.slice];
    end = piece.slice_offset == end &&
                  (piece.rows == 1 || piece.slice_stride == piece.length)
              ? end + piece.rows * piece.length
              : kOutOfOrder;
  }
  for (size_t i = 0; i < views.size(); ++i) {
    once[i] = filled[i] == views[i].count && strips[i].size() == 1;
  }
  return once;
}

struct Writes {
  std::vector<Piece> tasks;
  uint64_t elements = 0;
};

Writes WritesOf(std::span<const View> views, std::span<const Piece> pieces) {
  Writes writes;
  writes.tasks.reserve(pieces.size());
  for (const Piece& piece : pieces) {
    const View& view = views[piece.slice];
    writes.elements += piece.rows * piece.length;
    ForEachTask(
        piece.rows, piece.length,
        [&](uint64_t row, uint64_t rows, uint64_t column, uint64_t length) {
          Piece& task = writes.tasks.emplace_back(piece);
          task.rows = rows;
          task.length = length;
          task.buffer_offset +=
              (row * piece.buffer_stride + column) * view.element_size;
          task.slice_offset += row * piece.slice_stride + column;
        });
  }
  return writes;
}

void Write(const View& view, const Piece& task, const std::byte* buffer) {
  for (uint64_t row = 0; row < task.rows; ++row) {
    WriteView(view, {task.slice_offset + row * task.slice_stride, task.length},
              buffer + task.buffer_offset +
                  row * task.buffer_stride * view.element_size);
  }
}

// The same for a packed view, whose elements lie at `strip` of their tensor.
// The pass digests what it has stored, and not its source.
Digest WriteAndDigest(const View& view, const Strip& strip, const Piece& task,
                      const std::byte* buffer) {
  Digest digest;
  for (uint64_t done = 0; done < task.rows * task.length;) {
    const uint64_t at = task.slice_offset + done;
    const uint64_t length = std::min(strip.length - at % strip.length,
                                     task.length - done % task.length);
    const uint64_t from =
        done / task.length * task.buffer_stride + done % task.length;
    const PassJob job = {
        .strip = {strip.first + at / strip.length * strip.stride +
                      at % strip.length,
                  length},
        .dtype = BitsOfSize(view.element_size),
        .source = buffer + task.buffer_offset + from * view.element_size,
        .served = view.data + at * view.element_size};
    digest.Add(SimdPass(job, {}).digest.value());
    done += length;
  }
  return digest;
}

}  // namespace

void ReadView(const View& view, FlatRange part, std::byte* to) {
  ForEachRow(view, part,
             [&](const std::byte* row, int64_t stride, uint64_t done,
                 int64_t count, int64_t size) {
               CopyStrided(to + done, size, row, stride, count, size);
             });
}

void WriteView(const View& view, FlatRange part, const std::byte* from) {
  ForEachRow(view, part,
             [&](std::byte* row, int64_t stride, uint64_t done, int64_t count,
                 int64_t size) {
               CopyStrided(row, stride, from + done, size, count, size);
             });
}

void Scatter(std::span<const View> views, std::span<const Piece> pieces,
             std::span<const std::byte> buffer, int threads) {
  const Writes writes = WritesOf(views, pieces);
  ParallelFor(writes.tasks.size(), writes.elements, threads, [&](size_t i) {
    Write(views[writes.tasks[i].slice], writes.tasks[i], buffer.data());
  });
}

std::vector<Digest> ScatterAndDigest(std::span<const View> views,
                                     std::span<const std::vector<Strip>> strips,
                                     std::span<const Piece> pieces,
                                     std::span<const std::byte> buffer,
                                     int threads) {
  const std::vector<bool> once = WrittenOnce(views, strips, pieces);
  const Writes writes = WritesOf(views, pieces);
  std::vector<Digest> of_task(writes.tasks.size());
  ParallelFor(writes.tasks.size(), writes.elements, threads, [&](size_t i) {
    const Piece& task = writes.tasks[i];
    const View& view = views[task.slice];
    if (once[task.slice]) {
      of_task[i] =
          WriteAndDigest(view, strips[task.slice][0], task, buffer.data());
    } else {
      Write(view, task, buffer.data());
    }
  });
  std::vector<View> rest(views.begin(), views.end());
  for (size_t i = 0; i < rest.size(); ++i) {
    if (once[i]) rest[i].count = 0;
  }
  std::vector<Digest> digests = DigestViews(rest, strips, threads);
  for (size_t i = 0; i < of_task.size(); ++i)
    digests[writes.tasks[i].slice].Add(of_task[i].value());
  return digests;
}

std::vector<Digest> DigestViews(std::span<const View> views,
                                std::span<const std::vector<Strip>> strips,
                                int threads) {
  struct Task {
    size_t view;
    uint64_t start;
    Strip strip;
    Digest digest = {};
  };
  std::vector<Task> tasks;
  uint64_t elements = 0;
  for (size_t i = 0; i < views.size(); ++i) {
    if (views[i].count == 0) continue;
    uint64_t start = 0;
    for (const Strip& strip : strips[i]) {
      ForEachTask(
          strip.rows, strip.length,
          [&](uint64_t row, uint64_t rows, uint64_t column, uint64_t length) {
            const uint64_t first = strip.first + row * strip.stride + column;
            tasks.push_back({i, start, {first, length, rows, strip.stride}});
            start += rows * length;
          });
    }
    elements += start;
  }
  ParallelFor(tasks.size(), elements, threads, [&](size_t i) {
    Task& task = tasks[i];
    const View& view = views[task.view];
    PassJob job = {.strip = task.strip,
                   .dtype = BitsOfSize(view.element_size),
                   .source_stride = task.strip.length};
    std::vector<std::byte> packed;
    if (view.extents.empty()) {
      job.source = view.data + task.start * view.element_size;
    } else {
      packed.resize(task.strip.count() * view.element_size);
      ReadView(view, {task.start, task.strip.count()}, packed.data());
      job.source = packed.data();
    }
    task.digest = SimdPass(job, {}).digest;
  });
  std::vector<Digest> digests(views.size());
  for (const Task& task : tasks) digests[task.view].Add(task.digest.value());
  return digests;
}

}  // namespace unstick::cpu
