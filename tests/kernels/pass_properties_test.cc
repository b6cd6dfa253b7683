#include <cstring>
#include <memory>

#include "kernels/core/reference.h"
#include "kernels/cpu/pass.h"
#include "tests/kernels/backends.h"
#include "tests/support/random.h"

namespace unstick::testing {
namespace {

// Ends exactly at its last byte, so ASan sees any access past it.
class Misaligned {
 public:
  Misaligned(size_t size, size_t shift) : bytes_(size + shift), shift_(shift) {}
  std::byte* data() { return bytes_.data() + shift_; }
  bool operator==(const Misaligned&) const = default;

 private:
  std::vector<std::byte> bytes_;
  size_t shift_;
};

// Mostly ordinary weights, some on the grid, and in some tensors the extremes.
std::vector<uint32_t> AnyMasters(Random& random, uint64_t count) {
  constexpr uint32_t kExtremes[] = {0x7F7F0000, 0x7F7F0001, 0xFF7FFFFF,
                                    0x7F800000, 0xFF800000, 0x7F800001,
                                    0x7FFFFFFF, 0xFFFFFFFF};
  const bool extreme = random.OneIn(3);
  std::vector<uint32_t> masters(count);
  for (uint32_t& bits : masters) {
    bits = random.Bits() & 0xBFFFFFFF;
    if (random.OneIn(8)) bits &= random.OneIn(2) ? 0xFFFF8000 : 0x8000FFFF;
    if (extreme && random.OneIn(700)) bits = kExtremes[random.Between(0, 7)];
  }
  return masters;
}

class PassProperties : public BackendTest {};
FOR_ALL_BACKENDS(PassProperties);

TEST_P(PassProperties, AnyCutAtAnyAlignmentEqualsTheWholeTensor) {
  for (uint64_t seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Shape shape = random.AnyShape(6000);
    const uint64_t count = ElementCount(shape);
    Draw draw = {random.OneIn(4), random.Bits()};
    if (seed % 4 == 3) draw = DrawForStep({.mode = Mode::kFp16}, 0);
    PassJob whole = {
        .strip = {0, count}, .rounded = !random.OneIn(3), .key = random.Bits()};
    if (!whole.rounded) whole.dtype = static_cast<Dtype>(random.Between(1, 20));
    const uint64_t in = SizeOf(whole.dtype);
    const uint64_t out = ServedSize(whole);
    const auto shift = [&] {
      return random.OneIn(2) ? 0 : random.Between(0, 17);
    };

    const std::vector<uint32_t> masters = AnyMasters(random, 2 * count);
    const size_t served_shift = shift();
    Misaligned expected(count * out, served_shift);
    Misaligned actual(count * out, served_shift);
    Misaligned previous(count * out, shift());
    whole.source = Bytes(masters);
    whole.served = previous.data();
    ReferencePass(whole, draw.fp16 ? draw : Draw{false, draw.tick + 1});
    for (uint64_t at = 0; draw.fp16 && at < count * out; at += 7) {
      previous.data()[at] ^= std::byte{1};
    }
    whole.served = expected.data();
    whole.previous = random.OneIn(4) ? nullptr : previous.data();
    const Tally tally = ReferencePass(whole, draw);

    std::vector<std::unique_ptr<Misaligned>> shards;
    std::vector<PassJob> jobs;
    for (const Region& region : random.Cut(shape)) {
      const std::vector<uint64_t> indices = IndicesOf(shape, region);
      shards.push_back(
          std::make_unique<Misaligned>(indices.size() * in, shift()));
      std::byte* packed = shards.back()->data();
      for (size_t i = 0; i < indices.size(); ++i) {
        std::memcpy(packed + i * in, whole.source + indices[i] * in, in);
      }
      for (const Strip& strip : Strips(shape, region)) {
        PassJob& job = jobs.emplace_back(whole);
        job.strip = strip;
        job.source = packed;
        job.source_stride = strip.length;
        job.served = actual.data() + strip.first * out;
        if (job.previous != nullptr) job.previous += strip.first * out;
        job.served_stride = strip.stride;
        packed += strip.count() * in;
      }
    }
    ASSERT_EQ(Pass(jobs, draw), tally);
    ASSERT_TRUE(actual == expected);

    for (PassJob& job : jobs) job.served = nullptr;
    ASSERT_EQ(Pass(jobs, draw), tally);
  }
}

// Laid out as in a sidecar's buffers, which is what the CUDA kernel's loops
// take.
TEST_P(PassProperties, LongAlignedRowsWithAnExtremeOrNone) {
  for (uint64_t seed = 0; seed < 48; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Draw draws[] = {{false, random.Bits()}, {true}, {true, 0, true}};
    const Dtype kept[] = {Dtype::kBfloat16, Dtype::kFloat16, Dtype::kUint16};
    const uint64_t rows = seed / 6 % 2 == 0 ? 1 : random.OneIn(2) ? 2 : 70;
    const uint64_t length = random.Between(140'000, 200'000) / rows;
    const uint64_t first = (uint64_t{1} << 35) - random.Between(0, 100'000);
    const uint64_t pitch = RoundUp(length, 8) + 8;
    PassJob job = {
        .strip = {first, length, rows, pitch + 8 * random.Between(0, 200)},
        .dtype = seed % 6 < 3 ? Dtype::kFloat32 : kept[seed % 3],
        .rounded = seed % 6 < 3,
        .key = random.Bits(),
        .source_stride = pitch,
        .served_stride = pitch};
    std::vector<uint32_t> source(rows * pitch);
    for (uint32_t& bits : source)
      bits = random.Bits() & (random.OneIn(8) ? 0xBFFF0000 : 0xBFFFBFFF);
    // Just beyond what each loop takes, in both halves.
    const uint32_t extremes[] = {0xFF7F0001, 0x7F7F8000, 0x477FF000,
                                 0x7F81FF81, 0xFC017C01, 0xFFFFFFFF};
    if (seed / 12 % 2 == 1)
      source[random.Between(8, length / 2)] = extremes[seed % 6];
    const uint64_t skip = first % 8;
    std::vector<uint16_t> previous(source.size());
    job.source = Bytes(source) + SizeOf(job.dtype) * skip;
    job.served = Bytes(previous) + 2 * skip;
    ReferencePass(job, draws[0]);
    job.previous = random.OneIn(4) ? nullptr : job.served;

    std::vector<uint16_t> expected(source.size());
    std::vector<uint16_t> actual(source.size());
    const Draw draw =
        seed % 3 == 0 ? Draw{false, draws[0].tick + 1} : draws[seed % 3];
    job.served = Bytes(expected) + 2 * skip;
    const Tally tally = ReferencePass(job, draw);
    job.served = Bytes(actual) + 2 * skip;
    ASSERT_EQ(Pass(job, draw), tally);
    ASSERT_TRUE(actual == expected);
    job.served = nullptr;
    ASSERT_EQ(Pass(job, draw), tally);
  }
}

TEST_P(PassProperties, IndicesPast32Bits) {
  // Where the index, and then the block number, leaves 32 bits.
  for (int power : {32, 35, 47}) {
    Random random(power);
    const std::vector<uint32_t> masters = AnyMasters(random, 9000);
    std::vector<uint16_t> expected(masters.size());
    std::vector<uint16_t> actual(masters.size());
    PassJob job = {
        .strip = {(uint64_t{1} << power) - 1234, 3000, 3, uint64_t{1} << 33},
        .rounded = true,
        .key = random.Bits(),
        .source = Bytes(masters),
        .source_stride = 3000,
        .served = Bytes(expected),
        .served_stride = 3000};
    const Tally tally = ReferencePass(job, {.tick = 5});
    job.served = Bytes(actual);
    EXPECT_EQ(Pass(job, {.tick = 5}), tally);
    EXPECT_EQ(actual, expected);
  }
}

TEST_P(PassProperties, LargeAndManySmallTensorsInOneCall) {
  Random random(1);
  std::vector<uint64_t> counts(2000);
  for (uint64_t& count : counts) count = random.Between(0, 40);
  counts[700] = 900'001;  // Enough for several threads, and many CUDA tiles.
  const std::vector<uint32_t> masters = AnyMasters(random, 1'000'000);
  std::vector<uint16_t> expected(masters.size());
  std::vector<uint16_t> actual(masters.size());
  std::vector<PassJob> jobs;
  std::vector<Tally> tallies;
  uint64_t at = 0;
  for (uint64_t count : counts) {
    PassJob job = {.strip = {0, count},
                   .rounded = true,
                   .key = random.Bits(),
                   .source = Bytes(masters) + 4 * at,
                   .served = Bytes(expected) + 2 * at};
    tallies.push_back(ReferencePass(job, {.tick = 9}));
    job.served = Bytes(actual) + 2 * at;
    jobs.push_back(job);
    at += count;
  }
  EXPECT_EQ(GetParam().run(jobs, {.tick = 9}), tallies);
  EXPECT_EQ(actual, expected);

  actual.assign(actual.size(), 0);
  cpu::RoundOnly(jobs, {.tick = 9}, 2);
  EXPECT_EQ(actual, expected);
}

TEST_P(PassProperties, EveryFiniteBf16ValueIsLeftAlone) {
  std::vector<uint32_t> masters;
  std::vector<uint16_t> expected;
  for (uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
    if ((bits & 0x7F80) == 0x7F80) continue;
    masters.push_back(bits << 16);
    expected.push_back(bits);
  }
  for (Draw draw : {Draw{true}, Draw{false, 0}, Draw{false, 77}}) {
    std::vector<uint16_t> served(masters.size());
    const Tally tally = Pass({.strip = {0, masters.size()},
                              .rounded = true,
                              .source = Bytes(masters),
                              .served = Bytes(served)},
                             draw);
    EXPECT_EQ(served, expected);
    EXPECT_EQ(tally.on_grid, masters.size());
  }
}

}  // namespace
}  // namespace unstick::testing
