// The sizes of two pieces, a Redraw, and then a delta's code for those pieces.
#include "kernels/delta/delta.h"

#include <hwy/targets.h>

#include <array>
#include <cstring>

#include "tests/fuzz/target.h"
#include "tests/support/random.h"

namespace unstick::fuzz::deltas {
namespace {

using delta::Redraw;
// Each has an allocation of its own, so that ASan sees a step past its end.
using Pieces = std::array<std::vector<std::byte>, 2>;

Pieces Bases(uint16_t first, uint8_t second) {
  static const std::vector<std::byte> noise = [] {
    testing::Random random(0);
    std::vector<std::byte> bytes(1 << 16);
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random.Bits());
    return bytes;
  }();
  return {std::vector(noise.begin(), noise.begin() + first),
          std::vector(noise.end() - second, noise.end())};
}

std::string Encode(const Pieces& bases, const Pieces& next,
                   const Redraw& redraw) {
  const delta::Change changes[] = {{bases[0].data(), next[0], redraw},
                                   {bases[1].data(), next[1]}};
  return delta::Encode(changes, /*threads=*/1);
}

std::optional<Pieces> Apply(std::string_view code, Pieces pieces) {
  const std::span<std::byte> spans[] = {pieces[0], pieces[1]};
  if (!delta::Apply(std::as_bytes(std::span(code)), spans, /*threads=*/1)) {
    return std::nullopt;
  }
  return pieces;
}

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  testing::Random random(1);
  for (const uint16_t size : {0, 7, 2, 130, 1000, 33'000}) {
    for (const bool flips : {false, true}) {
      const Redraw redraw = {
          random.Bits(),           1,   2, random.Bits() >> 20,
          random.Between(1, 5000), 6000};
      const auto second = static_cast<uint8_t>(random.Between(0, 40));
      const Pieces bases = Bases(size, second);
      Pieces next = bases;
      delta::Marks marks;
      for (uint64_t& word : marks) word = flips ? random.Bits() : 0;
      delta::ApplyFlips(redraw,
                        {0, std::min<size_t>(size / 2, delta::kBlockWords)},
                        marks, next[0].data());
      for (std::vector<std::byte>& piece : next) {
        for (size_t at = 0; at < piece.size(); at += 1 + piece.size() / 5) {
          piece[at] = static_cast<std::byte>(random.Bits());
        }
      }
      seeds.push_back(Pack(size, second, redraw) + Encode(bases, next, redraw));
    }
  }
  return seeds;
}

bool Run(std::string_view bytes) {
  Input input(bytes);
  const auto first = input.Take<uint16_t>();
  const Pieces bases = Bases(first, input.Take());
  auto redraw = input.Take<Redraw>();
  redraw.length = std::max<uint64_t>(redraw.length, 1);
  const std::optional<Pieces> next = Apply(input.rest(), bases);

  // Another instruction set gives the same.
  static const auto targets = hwy::SupportedAndGeneratedTargets();
  hwy::SetSupportedTargetsForTest(targets[redraw.key % targets.size()]);
  REQUIRE(Apply(input.rest(), bases) == next);
  hwy::SetSupportedTargetsForTest(targets[0]);

  if (!next) return false;
  REQUIRE(Apply(Encode(bases, *next, redraw), bases) == next);
  return true;
}

const bool registered = Register({"delta", Seeds, Run});

}  // namespace
}  // namespace unstick::fuzz::deltas
