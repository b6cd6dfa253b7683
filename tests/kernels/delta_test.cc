#include "kernels/delta/delta.h"

#include <cstring>
#include <random>

#include "kernels/cpu/pass.h"
#include "tests/kernels/backends.h"
#include "tests/support/random.h"

namespace unstick::testing {
namespace {

using delta::Change;
using delta::kBlockWords;
using delta::Redraw;
using Data = std::vector<std::byte>;

std::vector<Backend> HighwayTargets() {
  std::vector<Backend> backends = AllBackends();
  std::erase_if(backends, [](const Backend& one) { return one.target == 0; });
  return backends;
}

class DeltaTest : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(, DeltaTest, ::testing::ValuesIn(HighwayTargets()),
                         ::testing::PrintToStringParamName());

struct Versions {
  Data base;
  Data next;
  std::optional<Redraw> redraw = {};

  Change change() const { return {base.data(), next, redraw}; }
};

std::string Encode(const Versions& versions) {
  const Change change = versions.change();
  return delta::Encode({&change, 1}, 1);
}

// The code is copied, so that a sanitizer sees a read past its end.
bool Apply(std::string_view code, Data& data) {
  const auto* bytes = reinterpret_cast<const std::byte*>(code.data());
  const std::span piece(data);
  return delta::Apply(Data(bytes, bytes + code.size()), {&piece, 1}, 1);
}

double BitsPerWeight(const Versions& versions) {
  const std::string code = Encode(versions);
  Data held = versions.base;
  EXPECT_TRUE(Apply(code, held));
  EXPECT_TRUE(held == versions.next);
  return 16.0 * static_cast<double>(code.size()) /
         static_cast<double>(held.size());
}

// Steps 4 and 5 of weights from N(0, 0.02^2), which move by 3e-7.
Versions OneStep(Mode mode, Strip strip, bool from_bf16 = false) {
  constexpr uint64_t kKey = 0x0123456789ABCDEF;
  std::mt19937 random(strip.length);
  std::normal_distribution<float> normal(0, 0.02F);
  std::vector<float> masters(strip.count());
  for (float& weight : masters) {
    weight = std::bit_cast<float>(std::bit_cast<uint32_t>(normal(random)) &
                                  (from_bf16 ? 0xFFFF0000 : 0xFFFFFFFF));
  }
  const auto serve = [&](uint64_t step) {
    for (float& weight : masters) weight += random() % 2 == 0 ? 3e-7F : -3e-7F;
    Data served(2 * strip.count());
    const PassJob job = {.strip = strip,
                         .rounded = true,
                         .key = kKey,
                         .source = Bytes(masters),
                         .source_stride = strip.length,
                         .served = served.data(),
                         .served_stride = strip.length};
    cpu::RoundOnly({&job, 1}, DrawForStep({.mode = mode}, step), 1);
    return served;
  };
  Versions versions = {serve(4), serve(5)};
  if (mode == Mode::kStochastic) {
    versions.redraw = {kKey, 4, 5, strip.first, strip.length, strip.stride};
  }
  return versions;
}

// Any bytes, of which any share changes, by a little or by anything.
Versions AnyVersions(Random& random, uint64_t most_bytes) {
  Versions versions;
  versions.base.resize(random.Between(0, most_bytes));
  for (std::byte& byte : versions.base) byte = std::byte(random.Bits());
  versions.next = versions.base;
  const uint64_t rarity = uint64_t{1} << random.Between(0, 4) * 3;
  const uint64_t jumps = uint64_t{1} << random.Between(0, 8);
  for (size_t at = 0; at + 2 <= versions.next.size(); at += 2) {
    if (!random.OneIn(rarity)) continue;
    const uint64_t step =
        random.OneIn(jumps) ? random.Bits() : 2 * random.Between(0, 1) - 1;
    std::byte* word = &versions.next[at];
    StoreUnaligned<uint16_t>(LoadUnaligned<uint16_t>(word) + step, word);
  }
  if (!versions.next.empty() && random.OneIn(2))
    versions.next.back() ^= std::byte{0x80};
  if (random.OneIn(2)) {
    versions.redraw = {random.Bits(), random.Bits(),           random.Bits(),
                       random.Bits(), random.Between(1, 3000), random.Bits()};
  }
  return versions;
}

TEST_P(DeltaTest, ASmallStepTakesFewBitsInEveryMode) {
  const Strip strip = {0, 4 * kBlockWords};
  EXPECT_LT(BitsPerWeight(OneStep(Mode::kStochastic, strip)), 1.1);
  EXPECT_LT(BitsPerWeight(OneStep(Mode::kHeld, strip)), 0.2);
  EXPECT_LT(BitsPerWeight(OneStep(Mode::kNearest, strip)), 0.2);
  EXPECT_LT(BitsPerWeight(OneStep(Mode::kFp16, strip)), 0.8);
  EXPECT_LT(BitsPerWeight(OneStep(Mode::kStochastic, strip, true)), 0.5);
}

TEST_P(DeltaTest, TheDrawsAreThoseOfTheWeightsPlaceInTheTensor) {
  Versions columns =
      OneStep(Mode::kStochastic, {(uint64_t{1} << 35) - 9001, 333, 100, 1001});
  EXPECT_LT(BitsPerWeight(columns), 1.15);
  if (columns.redraw) ++columns.redraw->first;
  EXPECT_GT(BitsPerWeight(columns), 1.5);
}

TEST_P(DeltaTest, AnyPiecesRoundTripAndHardlyGrow) {
  Random random(1);
  for (int trial = 0; trial < 30; ++trial) {
    std::vector<Versions> all(random.Between(1, 4));
    std::vector<Data> held(all.size());
    std::vector<Change> changes;
    std::vector<std::span<std::byte>> pieces;
    size_t most = 0;
    for (size_t i = 0; i < all.size(); ++i) {
      all[i] = AnyVersions(random, random.OneIn(3) ? 5 * kBlockWords : 300);
      held[i] = all[i].base;
      changes.push_back(all[i].change());
      if (random.OneIn(8)) {
        changes.back().base = nullptr;
        held[i].assign(held[i].size(), std::byte{7});
      }
      pieces.emplace_back(held[i]);
      most += held[i].size() + 64;
    }
    const std::string code = delta::Encode(changes, 1);
    EXPECT_LE(code.size(), most);
    ASSERT_TRUE(delta::Apply(std::as_bytes(std::span(code)), pieces, 1));
    for (size_t i = 0; i < all.size(); ++i) ASSERT_TRUE(held[i] == all[i].next);
  }
}

TEST(Delta, EveryDifferenceRoundTripsOnAnyNumberOfThreads) {
  std::vector<uint16_t> base(8 << 16, 0x7F80);
  std::vector<uint16_t> next = base;
  for (size_t i = 0; i < 1 << 16; ++i) next[8 * i] = i;
  const Change change = {Bytes(base), std::as_bytes(std::span(next))};
  const std::string code = delta::Encode({&change, 1}, 2);
  EXPECT_LT(code.size(), base.size());
  EXPECT_TRUE(code == delta::Encode({&change, 1}, 1));
  const auto piece = std::as_writable_bytes(std::span(base));
  ASSERT_TRUE(delta::Apply(std::as_bytes(std::span(code)), {&piece, 1}, 2));
  EXPECT_TRUE(base == next);
}

// Clients of other releases read this format. The codes are worked out by hand,
// from docs/cluster.md.
TEST_P(DeltaTest, TheFormatIsFixed) {
  const std::vector<uint16_t> base(16, 0x3C00);
  std::vector<uint16_t> next = base;
  next[2] -= 1;
  next[9] += 3;
  Change change = {Bytes(base), std::as_bytes(std::span(next))};
  // Gap 2 of order 2, -1, gap 6, +3: 101 11 01010 0101, lowest bit first.
  EXPECT_EQ(delta::Encode({&change, 1}, 1),
            std::string("\0\1\2\0\2\0\x5D\x29", 8));

  change.redraw = {.key = 0, .base_tick = 0, .next_tick = 1, .length = 16};
  for (uint32_t i = 0; i < 16; ++i) {
    const bool rose = DitherAt(DitherBlock(0, 1, i / 8), i % 8) >
                      DitherAt(DitherBlock(0, 0, i / 8), i % 8);
    next[i] = base[i] + (i % 3 != 0 ? 0 : (rose ? 1 : -1));
  }
  std::string expected(49, '\0');
  expected[0] = expected[17] = 1;
  expected[33] = 16;
  expected += std::string("\2\0\0\2\0\x49\x92", 7);
  EXPECT_EQ(delta::Encode({&change, 1}, 1), expected);
}

TEST_P(DeltaTest, ACodeThatIsCutOrTooLongIsRefusedAndDamageStaysInBounds) {
  Random random(2);
  int refused = 0;
  constexpr int kTrials = 2000;
  for (int trial = 0; trial < kTrials; ++trial) {
    Versions versions = AnyVersions(random, 400);
    std::string code = Encode(versions);
    ASSERT_FALSE(Apply(code + '\0', versions.base));
    if (code.empty()) continue;
    ASSERT_FALSE(Apply(code.substr(0, random.Between(0, code.size() - 1)),
                       versions.base));
    for (uint64_t hits = random.Between(1, 4); hits > 0; --hits) {
      code[random.Between(0, code.size() - 1)] =
          static_cast<char>(random.OneIn(2) ? random.Bits() : 0);
    }
    refused += Apply(code, versions.base) ? 0 : 1;
  }
  EXPECT_GT(refused, kTrials / 10);
}

}  // namespace
}  // namespace unstick::testing
