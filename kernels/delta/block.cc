#include "kernels/delta/block.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/core/portable.h"
#include "kernels/delta/bits.h"

namespace unstick::delta {
namespace {

enum class Kind : uint8_t { kWhole = 0, kList = 1, kFlipsAndList = 2 };

struct [[gnu::packed]] Header {
  Kind kind;
  uint16_t listed;  // How many words the list has.
  uint16_t length;  // Of the rest, in bytes.
};
static_assert(sizeof(Header) == 5);

// A listed word takes about seven bits when one in this many is listed. From
// there on a bit for every word is about as short, and quicker.
constexpr size_t kListUpToOneIn = 8;

// Steps of one, up or down, take two bits.
constexpr int kDifferenceOrder = 1;

int GapOrder(size_t words, size_t listed) {
  const size_t gap = words / std::max<size_t>(listed, 1);
  return std::max(static_cast<int>(std::bit_width(gap * 3 / 4)) - 1, 0);
}

// 1, -1, 2, -2 and so on, modulo 2^16, become 0, 1, 2, 3.
uint32_t Fold(uint16_t difference) {
  const auto value = static_cast<int16_t>(-difference);
  return static_cast<uint16_t>((value * 2) ^ (value >> 15)) - 1U;
}

uint16_t Unfold(uint64_t folded) {
  return static_cast<uint16_t>(-(((folded + 1) / 2) ^ -((folded + 1) % 2)));
}

// Each marked word, as the gap before it and its difference. It gives up once
// it is past `limit` bytes.
size_t WriteList(const Marks& marks, size_t words, size_t listed,
                 const std::byte* base, const std::byte* next, size_t limit,
                 std::byte* to) {
  const int order = GapOrder(words, listed);
  BitWriter writer(to);
  size_t after_last = 0;
  for (size_t i = 0; i * 64 < words; ++i) {
    for (uint64_t bits = marks[i]; bits != 0; bits &= bits - 1) {
      if (writer.size() > limit) return writer.size();
      const size_t at = i * 64 + std::countr_zero(bits);
      writer.Put(at - after_last, order);
      writer.Put(Fold(LoadUnaligned<uint16_t>(next + 2 * at) -
                      LoadUnaligned<uint16_t>(base + 2 * at)),
                 kDifferenceOrder);
      after_last = at + 1;
    }
  }
  return writer.size();
}

bool ApplyList(std::span<const std::byte> list, size_t words, size_t listed,
               std::byte* data) {
  const int order = GapOrder(words, listed);
  BitReader reader(list);
  for (uint64_t at = 0; listed > 0; --listed, ++at) {
    at += reader.Get(order);
    if (at >= words) return false;
    const auto word =
        static_cast<uint16_t>(LoadUnaligned<uint16_t>(data + 2 * at) +
                              Unfold(reader.Get(kDifferenceOrder)));
    StoreUnaligned(word, data + 2 * at);
  }
  return reader.AtEnd();
}

std::string CodeOf(Kind kind, size_t listed, std::span<const std::byte> rest) {
  const Header header = {kind, static_cast<uint16_t>(listed),
                         static_cast<uint16_t>(rest.size())};
  std::string code;
  code.reserve(sizeof(header) + rest.size());
  code.append(reinterpret_cast<const char*>(&header), sizeof(header));
  code.append(reinterpret_cast<const char*>(rest.data()), rest.size());
  return code;
}

}  // namespace

std::string EncodeBlock(const Block& block, const std::byte* base,
                        const std::byte* next) {
  const auto whole = [&] {
    return CodeOf(Kind::kWhole, 0, {next, block.size});
  };
  if (base == nullptr || block.size % 2 != 0) return whole();
  const size_t words = block.words().count;
  std::byte rest[kBlockBytes + 2 * BitWriter::kReach];
  size_t length = 0;
  Kind kind = Kind::kList;
  Marks changes = {};
  size_t listed = MarkChanges(base, next, words, changes);
  if (block.redraw && listed * kListUpToOneIn > words) {
    kind = Kind::kFlipsAndList;
    Marks flips = {};
    MarkFlips(*block.redraw, block.words(), base, next, flips);
    length = CeilDiv(words, 8);
    std::memcpy(rest, flips.data(), length);
    listed = 0;
    for (size_t i = 0; i * 64 < words; ++i) {
      changes[i] &= ~flips[i];
      listed += std::popcount(changes[i]);
    }
  }
  length += WriteList(changes, words, listed, base, next, block.size - length,
                      rest + length);
  return length < block.size ? CodeOf(kind, listed, {rest, length}) : whole();
}

std::optional<size_t> CodeLength(std::span<const std::byte> code) {
  if (code.size() < sizeof(Header)) return std::nullopt;
  const size_t length =
      sizeof(Header) + LoadUnaligned<Header>(code.data()).length;
  return length <= code.size() ? std::optional(length) : std::nullopt;
}

bool ApplyBlock(const Block& block, std::span<const std::byte> code,
                std::byte* data) {
  const auto header = LoadUnaligned<Header>(code.data());
  std::span<const std::byte> rest = code.subspan(sizeof(Header));
  if (header.kind == Kind::kWhole) {
    if (rest.size() != block.size) return false;
    std::memcpy(data, rest.data(), block.size);
    return true;
  }
  const size_t words = block.words().count;
  if (header.kind == Kind::kFlipsAndList) {
    const size_t length = CeilDiv(words, 8);
    if (!block.redraw || rest.size() < length) return false;
    Marks flips = {};
    std::memcpy(flips.data(), rest.data(), length);
    ApplyFlips(*block.redraw, block.words(), flips, data);
    rest = rest.subspan(length);
  } else if (header.kind != Kind::kList) {
    return false;
  }
  return ApplyList(rest, words, header.listed, data);
}

}  // namespace unstick::delta
