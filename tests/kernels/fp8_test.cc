#include <bit>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "kernels/core/reference.h"
#include "kernels/cpu/pass.h"
#include "tests/kernels/backends.h"
#include "tests/support/random.h"

namespace unstick::testing {
namespace {

template <typename T>
std::vector<T> HexWords(const std::string& text) {
  std::istringstream in(text);
  std::vector<T> values;
  for (uint64_t value = 0; in >> std::hex >> value;) values.push_back(value);
  return values;
}

// The contract as it is written. Doubles hold every step of it exactly.
double Contract(float master, int exponent, bool nearest, uint32_t dither) {
  const double x = std::ldexp(std::abs(double{master}), -exponent);
  const double step =
      std::ldexp(1, std::max(x > 0 ? std::ilogb(x) : -6, -6) - 3);
  const double steps =
      nearest ? std::nearbyint(x / step)
              : std::floor((std::floor(x / step * 65536) + dither) / 65536);
  return std::copysign(std::ldexp(std::min(steps * step, 448.0), exponent),
                       master);
}

// From far below the subnormals to the largest value, with ties and near ties.
uint32_t MasterNear(Random& random, int exponent, bool may_saturate) {
  uint32_t bits = ScaleBits(exponent - 14) + random.Between(0, 22 << 23);
  if (random.OneIn(4)) bits &= ~0U << random.Between(16, 23);
  if (random.OneIn(8)) bits += random.Between(0, 2) - 1;
  if (random.OneIn(50)) bits = random.Between(0, 1) * random.Between(0, bits);
  if (may_saturate && random.OneIn(900))
    bits = LargestOrdinaryFp8(exponent) + random.Between(0, 0x1FFFFF);
  return bits | (random.OneIn(2) ? 0x80000000 : 0);
}

int AnyExponent(Random& random) {
  if (random.OneIn(4))
    return random.OneIn(2) ? kLeastExponent : kGreatestExponent;
  return static_cast<int>(random.Between(0, 40)) - 25;
}

TEST(Fp8, TheRuleIsTheContract) {
  Random random(0);
  for (int i = 0; i < 300'000; ++i) {
    const int exponent = AnyExponent(random);
    const uint32_t bits = MasterNear(random, exponent, /*may_saturate=*/true);
    const bool nearest = random.OneIn(2);
    const uint32_t dither =
        random.OneIn(8) ? 0xFFFF : random.Between(0, 0xFFFF);
    const float value = Fp8ToFloat(
        RoundBitsToFp8(bits, exponent, {nearest}, dither).bits, exponent);
    const auto expected = static_cast<float>(
        Contract(std::bit_cast<float>(bits), exponent, nearest, dither));
    ASSERT_EQ(std::bit_cast<uint32_t>(value), std::bit_cast<uint32_t>(expected))
        << std::hex << bits << " " << dither << std::dec << " at " << exponent;
    ASSERT_TRUE(IsOnGrid(std::bit_cast<uint32_t>(value)));
  }
}

TEST(Fp8, TheExponentIsTheLeastThatLeavesRoomToDouble) {
  for (const int exponent : {-99, -11, 0, 119}) {
    const auto limit = std::bit_cast<uint32_t>(std::ldexp(224.0F, exponent));
    EXPECT_EQ(ExponentFor(limit), exponent);
    EXPECT_EQ(ExponentFor(limit + 1), exponent + 1);
    EXPECT_EQ(ExponentFor(limit - (1 << 23) + 1), exponent);
  }
  EXPECT_EQ(ExponentFor(0), -100);
}

// The seeds are fixed. The limit is five standard errors.
TEST(Fp8, RoundsUpInProportionToTheRemainder) {
  constexpr size_t kCount = 1 << 18;
  // Zero, a subnormal, the last of those, across a power of two, and the top.
  for (const uint8_t below : {0x00, 0x83, 0x07, 0x3F, 0xFD}) {
    for (const float chance : {1.0F / 1024, 0.3F, 0.5F, 0.999F}) {
      const float low = Fp8ToFloat(below, -9);
      const std::vector<float> masters(
          kCount, low + chance * (Fp8ToFloat(below + 1, -9) - low));
      std::vector<uint8_t> served(kCount);
      const PassJob job = {.strip = {0, kCount},
                           .rounded = true,
                           .key = below,
                           .source = Bytes(masters),
                           .served = Bytes(served),
                           .fp8 = true,
                           .exponent = -9};
      cpu::RunPass({&job, 1}, {.tick = std::bit_cast<uint32_t>(chance)}, 1);
      const auto ups = std::ranges::count(served, below + 1);
      EXPECT_EQ(ups + std::ranges::count(served, below), kCount);
      const double mean = kCount * double{chance};
      EXPECT_NEAR(static_cast<double>(ups), mean,
                  5 * std::sqrt(mean * (1 - chance)));
    }
  }
}

class Fp8Pass : public BackendTest {};
FOR_ALL_BACKENDS(Fp8Pass);

TEST_P(Fp8Pass, KnownAnswers) {
  const auto cases = nlohmann::json::parse(
      std::ifstream(UNSTICK_TEST_DATA "/fp8-vectors.json"));
  ASSERT_EQ(cases.size(), 4);
  for (const nlohmann::json& one : cases) {
    const Rounding rounding = {
        one["seed"],
        ModeFromName(one["mode"].get<std::string>()).value_or(Mode::kFp16)};
    const auto expected = HexWords<uint8_t>(one["e4m3"]);
    // Each value alone among zeros too, since one that saturates is not for
    // vectors.
    for (size_t alone = 0; alone <= expected.size(); ++alone) {
      auto masters = HexWords<uint32_t>(one["fp32"]);
      std::vector<uint8_t> wanted = expected;
      for (size_t i = 0; alone < expected.size() && i < masters.size(); ++i) {
        if (i != alone) masters[i] = wanted[i] = 0;
      }
      masters.resize(100);
      wanted.resize(100);
      std::vector<uint8_t> served(100);
      Pass({.strip = {one["first_index"], masters.size()},
            .rounded = true,
            .key = TensorKey(one["name"].get<std::string>(), rounding.seed),
            .source = Bytes(masters),
            .served = Bytes(served),
            .fp8 = true,
            .exponent = one["exponent"]},
           DrawForStep(rounding, one["step"]));
      EXPECT_EQ(served, wanted) << one["mode"] << " " << alone;
    }
  }
}

// Some are laid out as in a sidecar's buffers, which the CUDA kernel's loops
// take.
TEST_P(Fp8Pass, EqualsTheReferenceAndSoDoesACopyOfItsBytes) {
  for (uint64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const bool aligned = seed % 3 != 0;
    const uint64_t rows = seed % 4 < 2 ? 1 : random.Between(2, 40);
    const uint64_t length =
        random.Between(40, seed % 2 == 0 ? 140'000 : 3000) / rows;
    const uint64_t first = (uint64_t{1} << 35) - random.Between(0, 100'000);
    const uint64_t pitch = aligned ? RoundUp(length, 8) + 8 : length + 11;
    const uint64_t skip = aligned ? first % 8 : random.Between(0, 7);
    const int exponent = AnyExponent(random);
    std::vector<uint32_t> masters(rows * pitch);
    for (uint32_t& bits : masters)
      bits = MasterNear(random, exponent, seed % 5 == 0);
    if (seed % 7 == 0)
      masters[skip + random.Between(0, length - 1)] = 0xFF800000;
    std::vector<uint8_t> previous(masters.size());
    std::vector<uint8_t> expected(masters.size());
    std::vector<uint8_t> actual(masters.size());
    PassJob job = {
        .strip = {first, length, rows, pitch + 8 * random.Between(0, 9)},
        .rounded = true,
        .key = random.Bits(),
        .source = Bytes(masters) + 4 * skip,
        .source_stride = pitch,
        .served = Bytes(previous) + skip,
        .served_stride = pitch,
        .fp8 = true,
        .exponent = static_cast<int16_t>(exponent)};
    ReferencePass(job, {});
    job.previous = random.OneIn(4) ? nullptr : job.served;
    const Draw draw = {random.OneIn(3), random.Bits()};
    job.served = Bytes(expected) + skip;
    const Tally tally = ReferencePass(job, draw);
    job.served = Bytes(actual) + skip;
    ASSERT_EQ(Pass(job, draw), tally);
    ASSERT_TRUE(actual == expected);

    std::vector<uint8_t> copy(masters.size());
    const Tally copied = Pass({.strip = job.strip,
                               .dtype = Dtype::kFloat8E4m3fn,
                               .source = job.served,
                               .source_stride = pitch,
                               .served = Bytes(copy) + skip,
                               .served_stride = pitch});
    ASSERT_EQ(copied.digest, tally.digest);
    ASSERT_EQ(copied.first_non_finite, tally.first_non_finite);
    ASSERT_TRUE(copy == expected);
  }
}

}  // namespace
}  // namespace unstick::testing
