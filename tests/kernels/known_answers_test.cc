#include <bit>
#include <cfenv>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "kernels/cpu/pass.h"
#include "tests/kernels/backends.h"

namespace unstick::testing {
namespace {

using nlohmann::json;

json Cases(const std::string& file) {
  json cases =
      json::parse(std::ifstream(UNSTICK_TEST_DATA "/" + file))["cases"];
  EXPECT_GE(cases.size(), 7);
  return cases;
}

template <typename T>
std::vector<T> Hex(const json& text) {
  std::istringstream in(text.get<std::string>());
  std::vector<T> values;
  for (uint64_t value = 0; in >> std::hex >> value;) values.push_back(value);
  return values;
}

uint64_t Decimal(const json& text) {
  return std::stoull(text.get<std::string>());
}

TEST(Philox, MatchesRandom123) {
  using Words = std::vector<uint32_t>;
  const auto run = [](PhiloxWords counter, uint64_t key) {
    const PhiloxWords out = Philox(counter, key);
    return Words(out.word, out.word + 4);
  };
  EXPECT_EQ(run({}, 0),
            (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(run({{~0U, ~0U, ~0U, ~0U}}, ~uint64_t{0}),
            (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(run({{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}},
                0x299f31d0a4093822),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

TEST(Contract, KeysAndDithers) {
  for (const json& one : Cases("rounding-vectors.json")) {
    const uint64_t key =
        TensorKey(one["name"].get<std::string>(), Decimal(one["seed"]));
    EXPECT_EQ(key, Hex<uint64_t>(one["key"])[0]);
    uint64_t index = Decimal(one["first_index"]);
    for (uint32_t expected : Hex<uint32_t>(one["dither"])) {
      EXPECT_EQ(DitherAt(DitherBlock(key, Decimal(one["step"]), index / 8),
                         index % 8),
                expected);
      ++index;
    }
  }
}

TEST(Contract, TickIsTheStepOverRedrawEvery) {
  const Rounding every_four = {.redraw_every = 4};
  EXPECT_EQ(DrawForStep(every_four, 3).tick, 0);
  EXPECT_EQ(DrawForStep(every_four, 4).tick, 1);
  EXPECT_EQ(DrawForStep(every_four, 11).tick, 2);
  EXPECT_EQ(DrawForStep({.mode = Mode::kHeld}, 11).tick, 0);
}

class KnownAnswers : public BackendTest {};
FOR_ALL_BACKENDS(KnownAnswers);

TEST_P(KnownAnswers, Rounding) {
  for (const json& one : Cases("rounding-vectors.json")) {
    for (Mode mode : {Mode::kStochastic, Mode::kHeld, Mode::kNearest}) {
      const Rounding rounding = {Decimal(one["seed"]), mode};
      const auto expected = Hex<uint16_t>(one[std::string(ModeName(mode))]);
      // Alone, and then with enough after them to reach the widest vectors.
      for (size_t padding : {0, 100}) {
        auto masters = Hex<uint32_t>(one["fp32"]);
        masters.resize(masters.size() + padding);
        std::vector<uint16_t> served(masters.size());
        Pass({.strip = {Decimal(one["first_index"]), masters.size()},
              .rounded = true,
              .key = TensorKey(one["name"].get<std::string>(), rounding.seed),
              .source = Bytes(masters),
              .served = Bytes(served)},
             DrawForStep(rounding, Decimal(one["step"])));
        served.resize(expected.size());
        EXPECT_EQ(served, expected) << one["name"] << " " << ModeName(mode);
      }
    }
  }
}

TEST_P(KnownAnswers, Digests) {
  for (const json& one : Cases("digest-vectors.json")) {
    const uint64_t size = one["element_size"];
    const auto elements = Hex<uint64_t>(one["elements"]);
    std::vector<std::byte> packed(elements.size() * size);
    for (size_t i = 0; i < elements.size(); ++i) {
      memcpy(&packed[i * size], &elements[i], size);
    }
    const Tally tally =
        Pass({.strip = {Decimal(one["first_index"]), elements.size()},
              .dtype = BitsOfSize(size),
              .source = packed.data()});
    EXPECT_EQ(ToHex(tally.digest), one["digest"].get<std::string>());
  }
}

TEST_P(KnownAnswers, Counts) {
  std::vector<uint32_t> masters(3000,
                                0x3F800001);  // Just above 1: rounds to it.
  masters[5] = 0x3F800000;                    // On the grid.
  masters[6] =
      0x00000001;  // Its upper half is zero, but it is not on the grid.
  masters[7] = 0x80000000;     // On the grid.
  masters[1500] = 0xFF7FFFFF;  // Saturates.
  masters[2100] = 0x7F800000;
  masters[2999] = 0x7FFFFFFF;
  const std::vector<uint16_t> previous(masters.size(), 0x3F80);
  std::vector<uint16_t> served(masters.size());
  const Tally tally = Pass({.strip = {16, masters.size()},
                            .rounded = true,
                            .source = Bytes(masters),
                            .served = Bytes(served),
                            .previous = Bytes(previous)},
                           {.nearest = true});
  EXPECT_EQ(tally.on_grid, 2);
  EXPECT_EQ(tally.changed, 5);
  EXPECT_EQ(tally.saturated, 1);
  EXPECT_EQ(tally.non_finite, 2);
  EXPECT_EQ(tally.first_non_finite, 2116);
}

// The value of a positive fp16, by the standard's formula. 0x7C00 gives 65536.
float Fp16Value(int bits) {
  const int exponent = bits / 1024;
  return std::ldexp(static_cast<float>(bits % 1024 + (exponent > 0 ? 1024 : 0)),
                    std::max(exponent, 1) - 25);
}

TEST(Fp16, EveryValueWidensExactly) {
  for (int bits = 0; bits < kFp16Infinity; ++bits) {
    const auto expected = std::bit_cast<uint32_t>(Fp16Value(bits));
    ASSERT_EQ(std::bit_cast<uint32_t>(Fp16ToFloat(bits)), expected);
    ASSERT_EQ(std::bit_cast<uint32_t>(-Fp16ToFloat(bits | 0x8000)), expected);
  }
  EXPECT_EQ(Fp16ToFloat(0xFC00), -INFINITY);
  EXPECT_TRUE(std::isnan(Fp16ToFloat(kFp16Nan)));
}

TEST_P(KnownAnswers, EveryFp16ValueAndEveryTieBetweenTwo) {
  std::vector<uint32_t> masters;
  std::vector<uint16_t> expected;
  const auto add = [&](uint32_t master, int result) {
    masters.insert(masters.end(), {master, master | 0x80000000});
    expected.push_back(result);
    expected.push_back(result | 0x8000);
  };
  for (uint32_t exponent = 0; exponent < 102; ++exponent) {
    add(exponent << 23 | 0x7FFFFF, 0);
  }
  for (int bits = 0; bits < kFp16Infinity; ++bits) {
    const auto tie =
        std::bit_cast<uint32_t>((Fp16Value(bits) + Fp16Value(bits + 1)) / 2);
    add(std::bit_cast<uint32_t>(Fp16Value(bits)), bits);
    add(tie - 1, bits);
    if (bits + 1 == kFp16Infinity) break;
    add(tie, bits + bits % 2);
    add(tie + 1, bits + 1);
  }
  for (int rounding : {FE_UPWARD, FE_TONEAREST}) {
    std::fesetround(rounding);
    std::vector<uint16_t> served(masters.size());
    const Tally tally = Pass({.strip = {0, masters.size()},
                              .rounded = true,
                              .source = Bytes(masters),
                              .served = Bytes(served)},
                             DrawForStep({.mode = Mode::kFp16}, 3));
    EXPECT_EQ(served, expected);
    EXPECT_EQ(tally.saturated + tally.non_finite, 0);
  }
}

TEST_P(KnownAnswers, Fp16Counts) {
  std::vector<float> masters(5000, 1 + 0x1p-10F);  // Exact, but not in bf16.
  masters[5] = 0x1p-100F;                          // The other way round.
  masters[6] = 65519.996F;
  masters[1500] = -65520;
  masters[2100] = 65536;  // On the grid.
  masters[3100] = INFINITY;
  masters[4999] = -NAN;
  const std::vector<uint16_t> previous(masters.size(), 0x3C01);
  std::vector<uint16_t> expected = previous;
  expected[5] = 0;
  expected[6] = 0x7BFF;
  expected[1500] = 0xFC00;
  expected[2100] = expected[3100] = 0x7C00;
  expected[4999] = 0x7E00;
  std::vector<uint16_t> served(masters.size());
  const Tally tally = Pass({.strip = {16, masters.size()},
                            .rounded = true,
                            .source = Bytes(masters),
                            .served = Bytes(served),
                            .previous = Bytes(previous)},
                           DrawForStep({.mode = Mode::kFp16}, 0));
  EXPECT_EQ(served, expected);
  EXPECT_EQ(tally.on_grid, 2);
  EXPECT_EQ(tally.changed, 6);
  EXPECT_EQ(tally.saturated, 2);
  EXPECT_EQ(tally.non_finite, 4);
  EXPECT_EQ(tally.first_non_finite, 1516);
}

TEST_P(KnownAnswers, KeptTensorsMayHoldInfinityButNoNan) {
  struct Case {
    Dtype dtype;
    uint64_t largest;  // Infinity, where the type has one.
    uint64_t nan;
  };
  for (const Case& one : {
           Case{Dtype::kFloat64, 0xFFF0000000000000, 0x7FF0000000000001},
           Case{Dtype::kFloat32, 0xFF800000, 0xFF800001},
           Case{Dtype::kComplex64, 0x7F8000007F800000, 0x7FC0000000000000},
           Case{Dtype::kBfloat16, 0xFF80, 0xFF81},
           Case{Dtype::kFloat16, 0xFC00, 0x7C01},
           Case{Dtype::kFloat8E5m2, 0xFC, 0x7D},
           Case{Dtype::kFloat8E4m3fn, 0x7E, 0xFF},
           Case{Dtype::kFloat8E4m3fnuz, 0xFF, 0x80},
           Case{Dtype::kFloat8E8m0fnu, 0xFE, 0xFF},
       }) {
    const uint64_t size = SizeOf(one.dtype);
    std::vector<std::byte> data(200 * size);
    memcpy(&data[40 * size], &one.largest, size);
    PassJob job = {
        .strip = {0, 200}, .dtype = one.dtype, .source = data.data()};
    EXPECT_EQ(Pass(job).non_finite, 0) << DtypeName(one.dtype);
    memcpy(&data[77 * size], &one.nan, size);
    EXPECT_EQ(Pass(job).first_non_finite, 77) << DtypeName(one.dtype);
    job.dtype = BitsOfSize(size);
    EXPECT_EQ(Pass(job).non_finite, 0);
  }
}

TEST_P(KnownAnswers, SelfCheckPasses) { EXPECT_TRUE(cpu::PassesSelfCheck()); }

}  // namespace
}  // namespace unstick::testing
