#include "kernels/delta/delta.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "kernels/core/portable.h"
#include "kernels/cpu/parallel.h"
#include "kernels/delta/block.h"

namespace unstick::delta {
namespace {

// A piece starts with one of these bytes. A Redraw follows the second.
constexpr char kPlain = 0;
constexpr char kRedrawn = 1;
static_assert(sizeof(Redraw) == 48);

Block BlockAt(uint64_t offset, uint64_t piece_size,
              const std::optional<Redraw>& redraw) {
  return {offset, std::min<uint64_t>(kBlockBytes, piece_size - offset), redraw};
}

void WriteHead(const std::optional<Redraw>& redraw, std::string& code) {
  code += redraw ? kRedrawn : kPlain;
  if (!redraw) return;
  code.append(reinterpret_cast<const char*>(&*redraw), sizeof(Redraw));
}

bool ReadHead(std::span<const std::byte>& code, std::optional<Redraw>& redraw) {
  if (code.empty()) return false;
  const auto kind = static_cast<char>(code[0]);
  code = code.subspan(1);
  if (kind == kPlain) return true;
  if (kind != kRedrawn || code.size() < sizeof(Redraw)) return false;
  redraw = LoadUnaligned<Redraw>(code.data());
  code = code.subspan(sizeof(Redraw));
  return redraw->length > 0;
}

}  // namespace

std::string Encode(std::span<const Change> changes, int threads) {
  struct Task {
    const Change* change;
    uint64_t offset;
    std::string code = {};
  };
  std::vector<Task> tasks;
  uint64_t bytes = 0;
  for (const Change& change : changes) {
    bytes += change.next.size();
    for (uint64_t at = 0; at < change.next.size(); at += kBlockBytes) {
      tasks.push_back({&change, at});
    }
  }
  cpu::ParallelFor(tasks.size(), bytes / 2, threads, [&](size_t i) {
    auto& [change, at, code] = tasks[i];
    code = EncodeBlock(BlockAt(at, change->next.size(), change->redraw),
                       change->base != nullptr ? change->base + at : nullptr,
                       &change->next[at]);
  });
  size_t size = changes.size() * (1 + sizeof(Redraw));
  for (const Task& task : tasks) size += task.code.size();
  std::string code;
  code.reserve(size);
  for (const Task& task : tasks) {
    if (task.offset == 0) WriteHead(task.change->redraw, code);
    code += task.code;
  }
  return code;
}

bool Apply(std::span<const std::byte> code,
           std::span<const std::span<std::byte>> pieces, int threads) {
  struct Task {
    Block block;
    std::span<const std::byte> code;
    std::byte* data;
  };
  std::vector<Task> tasks;
  uint64_t bytes = 0;
  for (const std::span<std::byte> piece : pieces) {
    bytes += piece.size();
    std::optional<Redraw> redraw;
    if (!piece.empty() && !ReadHead(code, redraw)) return false;
    for (uint64_t at = 0; at < piece.size(); at += kBlockBytes) {
      const std::optional<size_t> length = CodeLength(code);
      if (!length) return false;
      tasks.push_back(
          {BlockAt(at, piece.size(), redraw), code.first(*length), &piece[at]});
      code = code.subspan(*length);
    }
  }
  if (!code.empty()) return false;
  std::atomic<bool> sound = true;
  cpu::ParallelFor(tasks.size(), bytes / 2, threads, [&](size_t i) {
    const Task& task = tasks[i];
    if (!ApplyBlock(task.block, task.code, task.data)) sound = false;
  });
  return sound;
}

}  // namespace unstick::delta
