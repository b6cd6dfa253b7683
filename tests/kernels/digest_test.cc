#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "kernels/cpu/simd.h"
#include "tests/kernels/backends.h"
#include "tests/support/random.h"

namespace unstick::testing {
namespace {

template <typename T>
Uint128 DigestOf(const std::vector<T>& values) {
  return cpu::SimdPass({.strip = {0, values.size()},
                        .dtype = BitsOfSize(sizeof(T)),
                        .source = Bytes(values)},
                       {})
      .digest.value();
}

template <typename T>
class DigestOfWidth : public ::testing::Test {};
using Widths = ::testing::Types<uint8_t, uint16_t, uint32_t, uint64_t>;
TYPED_TEST_SUITE(DigestOfWidth, Widths, );

TYPED_TEST(DigestOfWidth, ChangesWithAnyFlippedBit) {
  Random random(1);
  std::vector<TypeParam> values(1030);
  for (auto& value : values) value = random.Bits();
  const Uint128 before = DigestOf(values);
  for (size_t i : {0, 1, 511, 1023, 1024, 1029}) {
    for (size_t bit = 0; bit < 8 * sizeof(TypeParam); ++bit) {
      values[i] ^= TypeParam{1} << bit;
      EXPECT_TRUE(DigestOf(values) != before) << i << " " << bit;
      values[i] ^= TypeParam{1} << bit;
    }
  }
}

// Values that differ in the top bit alone are the hardest case for a sum.
TYPED_TEST(DigestOfWidth, ChangesWithAnySwapOfUnequalValues) {
  std::vector<TypeParam> values(2100);
  std::set<Uint128> digests;
  for (auto& value : values) {
    value = TypeParam{1} << (8 * sizeof(TypeParam) - 1);
    digests.insert(DigestOf(values));
    value = 0;
  }
  EXPECT_EQ(digests.size(), values.size());
}

// docs/rounding.md derives both guarantees from these two facts.
TEST(Digest, WeightsAreOddAndDistinctModulo2To64) {
  Random random(2);
  std::set<uint64_t> indices;
  for (uint64_t i = 0; i < 50'000; ++i) {
    indices.insert({i, i << 10, i << 32, random.Bits() >> 1});
  }
  std::set<uint64_t> weights;
  for (uint64_t index : indices) {
    const auto weight = static_cast<uint64_t>(DigestTerm(0, index));
    ASSERT_EQ(weight % 2048, 2 * (index % 1024) + 1);
    weights.insert(weight);
  }
  EXPECT_EQ(weights.size(), indices.size());
}

// Draws differ by one step in many places, which defeats Fletcher's sums.
TEST(Digest, TellsApartEveryPatternOfSmallChanges) {
  std::vector<Uint128> digests;
  std::vector<uint16_t> values(16);
  for (uint32_t pattern = 0; pattern < 1 << 16; ++pattern) {
    for (size_t i = 0; i < 16; ++i) values[i] = 0x3C00 + ((pattern >> i) & 1);
    digests.push_back(DigestOf(values));
  }
  std::sort(digests.begin(), digests.end());
  EXPECT_TRUE(std::adjacent_find(digests.begin(), digests.end()) ==
              digests.end());
}

TEST(Digest, NoticesMissingZeros) {
  EXPECT_TRUE(DigestOf(std::vector<uint16_t>(8)) !=
              DigestOf(std::vector<uint16_t>(7)));
}

}  // namespace
}  // namespace unstick::testing
