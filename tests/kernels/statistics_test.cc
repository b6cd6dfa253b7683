// Seeds are fixed, so these never flake. Limits are five standard errors.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <string>

#include "kernels/cpu/pass.h"
#include "tests/kernels/backends.h"

namespace unstick::testing {
namespace {

constexpr size_t kCount = 1 << 19;
constexpr uint32_t kHalfway = 0x3F808000;

// Whether each of many copies of one master rounds away from zero.
std::vector<bool> Ups(uint32_t master, uint64_t step,
                      const std::string& name = "w", Rounding rounding = {}) {
  const std::vector<uint32_t> masters(kCount, master);
  std::vector<uint16_t> served(kCount);
  const PassJob job = {.strip = {0, kCount},
                       .rounded = true,
                       .key = TensorKey(name, rounding.seed),
                       .source = Bytes(masters),
                       .served = Bytes(served)};
  cpu::RunPass({&job, 1}, DrawForStep(rounding, step), 1);
  std::vector<bool> ups(kCount);
  for (size_t i = 0; i < kCount; ++i) ups[i] = served[i] != master >> 16;
  return ups;
}

double StandardErrors(double hits, double trials, double chance) {
  return std::abs(hits - trials * chance) /
         std::sqrt(trials * chance * (1 - chance));
}

// How far the agreement of two fair coins, `lag` apart, is from chance.
double Dependence(const std::vector<bool>& a, const std::vector<bool>& b,
                  size_t lag = 0) {
  double agree = 0;
  for (size_t i = lag; i < kCount; ++i) agree += a[i] == b[i - lag] ? 1 : 0;
  return StandardErrors(agree, static_cast<double>(kCount - lag), 0.5);
}

TEST(Statistics, RoundsUpInProportionToTheRemainder) {
  // Positive, negative, subnormal, and across a power of two.
  for (uint32_t base : {0x3CA30000U, 0xBCA30000U, 0x00010000U, 0x3F7F0000U}) {
    for (uint32_t remainder : {0x0010, 0x010C, 0x4000, 0x8000, 0xFFF0}) {
      const std::vector<bool> ups = Ups(base + remainder, base / 7 + remainder);
      const auto hits =
          static_cast<double>(std::count(ups.begin(), ups.end(), true));
      EXPECT_LT(StandardErrors(hits, kCount, remainder / 65536.0), 5)
          << std::hex << base + remainder;
    }
  }
}

TEST(Statistics, OneWeightIsUnbiasedOverSteps) {
  constexpr int kSteps = 200'000;
  double ups = 0;
  for (uint64_t step = 0; step < kSteps; ++step) {
    const uint32_t dither =
        DitherAt(DitherBlock(TensorKey("w", 0), step, 3), 5);
    ups += RoundBits(0x3CA31000, dither).bits - 0x3CA3;
  }
  EXPECT_LT(StandardErrors(ups, kSteps, 1.0 / 16), 5);
}

TEST(Statistics, DithersAreUniformInBothBytes) {
  for (int shift : {0, 8}) {
    std::vector<double> bins(256);
    for (uint64_t block = 0; block < kCount / 8; ++block) {
      const PhiloxWords words = DitherBlock(TensorKey("w", 0), 1, block);
      for (uint32_t lane = 0; lane < 8; ++lane) {
        ++bins[(DitherAt(words, lane) >> shift) & 255];
      }
    }
    constexpr double kExpected = kCount / 256.0;
    double chi_square = 0;
    for (double bin : bins) {
      chi_square += std::pow(bin - kExpected, 2) / kExpected;
    }
    EXPECT_LT(std::abs(chi_square - 255), 5 * std::sqrt(2 * 255));
  }
}

TEST(Statistics, StepsAreIndependent) {
  const std::vector<bool> first = Ups(kHalfway, 0);
  for (uint64_t step :
       {uint64_t{1}, uint64_t{2}, uint64_t{256}, uint64_t{1} << 32}) {
    const std::vector<bool> later = Ups(kHalfway, step);
    for (size_t lag : {0, 8}) {
      EXPECT_LT(Dependence(first, later, lag), 5) << step;
    }
  }
}

TEST(Statistics, TensorsAndSeedsAreIndependent) {
  const std::vector<bool> first = Ups(kHalfway, 1, "layers.0.weight");
  EXPECT_LT(Dependence(first, Ups(kHalfway, 1, "layers.1.weight")), 5);
  EXPECT_LT(Dependence(first, Ups(kHalfway, 1, "layers.0.weight", {.seed = 1})),
            5);
}

TEST(Statistics, NeighboursAreIndependent) {
  const std::vector<bool> ups = Ups(kHalfway, 1);
  for (size_t lag : {1, 2, 7, 8, 64, 1024}) {
    EXPECT_LT(Dependence(ups, ups, lag), 5) << lag;
  }
}

// It also shows that Dependence can detect one.
TEST(Statistics, HeldKeepsItsDraw) {
  const Rounding held = {.mode = Mode::kHeld};
  EXPECT_GT(
      Dependence(Ups(kHalfway, 1, "w", held), Ups(kHalfway, 2, "w", held)),
      700);
}

}  // namespace
}  // namespace unstick::testing
