// What only the C++ client has. What both clients do is in tests/conformance.
#include <bit>
#include <future>

#include "clients/cpp/publisher.h"
#include "clients/cpp/subscriber.h"
#include "kernels/core/reference.h"
#include "tests/support/random.h"
#include "tests/support/sidecar_process.h"
#include "tests/support/status.h"

namespace unstick::testing {
namespace {

std::vector<float> AnyMasters(Random& random, uint64_t count) {
  std::vector<float> masters(count);
  for (float& value : masters) {
    value =
        std::bit_cast<float>(static_cast<uint32_t>(random.Bits() & 0xBFFFFFFF));
  }
  return masters;
}

std::vector<uint16_t> Expected(const std::vector<float>& masters,
                               uint64_t step) {
  std::vector<uint16_t> bits(masters.size());
  ReferencePass({.strip = {0, masters.size()},
                 .rounded = true,
                 .key = TensorKey("w", 0),
                 .source = reinterpret_cast<const std::byte*>(masters.data()),
                 .served = reinterpret_cast<std::byte*>(bits.data())},
                {.tick = step});
  return bits;
}

template <typename T>
std::vector<T> Pick(const std::vector<T>& whole, const Shape& shape,
                    const Region& region) {
  std::vector<T> part;
  for (uint64_t index : IndicesOf(shape, region)) part.push_back(whole[index]);
  return part;
}

class Client : public ::testing::TestWithParam<v1::Transport> {
 protected:
  ConnectOptions Options() const {
    return {.address = sidecar_.address(),
            .transport = GetParam(),
            .connect_timeout = 20,
            .timeout = 20};
  }

  SidecarProcess sidecar_;
};

INSTANTIATE_TEST_SUITE_P(
    , Client, ::testing::Values(v1::TRANSPORT_SHARED, v1::TRANSPORT_STREAM),
    [](const auto& test) { return v1::Transport_Name(test.param); });

TEST_P(Client, AVersionOfALostLedgerIsNotTakenForOneOfTheNew) {
  const float weight = 0.02F;
  const MasterTensor master = {"w", Dtype::kFloat32, {1}, &weight};
  const auto publisher = Publisher::Connect({.connect = Options()});
  ASSERT_OK(publisher);
  ASSERT_OK((*publisher)->Publish({&master, 1}, 1));
  const auto old = (*publisher)->Publish({&master, 1}, 2);
  ASSERT_OK(old);

  sidecar_.RestartWithoutState();
  const auto again = Publisher::Connect({.connect = Options()});
  ASSERT_OK(again);
  ASSERT_OK((*again)->Publish({&master, 1}, 3));
  const v1::VersionIdentity lost = IdentityOf(*old);
  const auto connection = Connection::Open(Options());
  ASSERT_OK(connection);
  EXPECT_TRUE(absl::IsFailedPrecondition(
      (*connection)->AwaitEngines("", 2, lost).status()));
  uint64_t first = 0;
  const auto note = [&](const v1::Version& version) {
    first = version.number();
    return false;
  };
  ASSERT_OK((*connection)->WatchVersions("", 2, 20, note, lost));
  EXPECT_EQ(first, 1U);
}

TEST_P(Client, AnySliceFollowsSmallStepsByDeltasIfItStreams) {
  Random random(1);
  const Shape shape = {300, 200};
  std::vector<float> masters = AnyMasters(random, ElementCount(shape));
  const MasterTensor master = {"w", Dtype::kFloat32, shape, masters.data()};
  const auto publisher = Publisher::Connect({Options()});
  const auto subscriber =
      Subscriber::Connect({.connect = Options(), .deltas = Deltas::kAlways});
  const auto connection = Connection::Open(Options());
  ASSERT_OK(publisher);
  ASSERT_OK(subscriber);
  ASSERT_OK(connection);
  uint64_t step = 0;
  for (const Region& slice : random.Cut(shape)) {
    std::vector<uint16_t> bits(ElementCount(slice));
    const TargetTensor target = {"w", Dtype::kBfloat16, shape, bits.data(),
                                 slice};
    for (int turn = 0; turn < 2; ++turn) {
      for (float& weight : masters) weight *= 1.00001F;
      ASSERT_OK((*publisher)->Publish({&master, 1}, ++step));
      ASSERT_OK((*subscriber)->LoadInto({&target, 1}));
      ASSERT_EQ(bits, Pick(Expected(masters, step), shape, slice));
    }
    const auto status = (*connection)->GetStatus("default");
    ASSERT_OK(status);
    EXPECT_LE(status->runs(0).subscribers(0).bytes_streamed(),
              bits.size() / 2 + 200);
  }
}

TEST_P(Client, AnyShardsInAndAnySlicesOutGiveTheReferenceBits) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const std::string run = std::to_string(seed);
    const Shape shape = random.AnyShape(9000);
    const std::vector<float> masters = AnyMasters(random, ElementCount(shape));
    const std::vector<Region> shards = random.Cut(shape);
    std::vector<std::future<absl::Status>> ranks;
    ranks.reserve(shards.size());
    for (uint32_t rank = 0; rank < shards.size(); ++rank) {
      ranks.push_back(
          std::async(std::launch::async, [&, rank]() -> absl::Status {
            const auto world_size = static_cast<uint32_t>(shards.size());
            ASSIGN_OR_RETURN(
                const auto publisher,
                Publisher::Connect({Options(), run, rank, world_size}));
            const std::vector<float> mine = Pick(masters, shape, shards[rank]);
            const MasterTensor tensor = {"w", Dtype::kFloat32, shape,
                                         mine.data(), shards[rank]};
            return publisher->Publish({&tensor, 1}, seed).status();
          }));
    }
    for (auto& rank : ranks) ASSERT_OK(rank.get());

    const auto subscriber = Subscriber::Connect({Options(), run});
    ASSERT_OK(subscriber);
    for (const Region& slice : random.Cut(shape)) {
      std::vector<uint16_t> bits(ElementCount(slice));
      const TargetTensor target = {"w", Dtype::kBfloat16, shape, bits.data(),
                                   slice};
      ASSERT_OK((*subscriber)->LoadInto({&target, 1}));
      ASSERT_EQ(bits, Pick(Expected(masters, seed), shape, slice));
    }
  }
}

TEST_P(Client, StridesMustMatchTheDimensions) {
  const std::vector<float> masters(6);
  const MasterTensor tensor = {"w", Dtype::kFloat32, {2, 3}, masters.data(), {},
                               {4}};
  const auto publisher = *Publisher::Connect({Options()});
  EXPECT_TRUE(FailsWith(publisher->Publish({&tensor, 1}, 1),
                        "1 stride for 2 dimensions"));
}

TEST_P(Client, AReadErrorMidwayLeavesThePublisherUsable) {
  const auto publisher = *Publisher::Connect({Options()});
  const Layout layout = {{{"w", Dtype::kFloat32, {9000}, FlatRange{0, 9000}}},
                         {}};
  bool broken = true;
  const auto read = [&](size_t /*shard*/, FlatRange part, std::byte* to) {
    std::fill_n(to, 4 * part.count, std::byte{0});
    return broken && part.start > 4000 ? Unavailable("the disk has gone")
                                       : absl::OkStatus();
  };
  EXPECT_TRUE(
      FailsWith(publisher->Publish(layout, read, 1), "the disk has gone"));
  broken = false;
  const auto version = publisher->Publish(layout, read, 1);
  ASSERT_OK(version);
  EXPECT_EQ(version->number(), 1);
}

}  // namespace
}  // namespace unstick::testing
