#include <bit>
#include <future>
#include <limits>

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
  ConnectOptions Options(double timeout = 20) const {
    return {.address = sidecar_.address(),
            .transport = GetParam(),
            .connect_timeout = 20,
            .timeout = timeout};
  }

  SidecarProcess sidecar_;
};

INSTANTIATE_TEST_SUITE_P(
    , Client, ::testing::Values(v1::TRANSPORT_SHARED, v1::TRANSPORT_STREAM),
    [](const auto& test) { return v1::Transport_Name(test.param); });

TEST_P(Client, AVersionOfALostLedgerIsNotTakenForOneOfTheNew) {
  const float weight = 0.02F;
  const MasterTensor master = {"w", Dtype::kFloat32, {1}, &weight};
  uint16_t served = 0;
  const TargetTensor target = {"w", Dtype::kBfloat16, {1}, &served};
  const auto publisher = Publisher::Connect({.connect = Options()});
  ASSERT_OK(publisher);
  ASSERT_OK((*publisher)->Publish({&master, 1}, 1));
  ASSERT_OK((*publisher)->Publish({&master, 1}, 2));
  const auto subscriber = Subscriber::Connect({.connect = Options()});
  ASSERT_OK(subscriber);
  const auto old = (*subscriber)->LoadInto({&target, 1});
  ASSERT_OK(old);

  sidecar_.RestartWithoutState();
  const auto again = Publisher::Connect({.connect = Options()});
  ASSERT_OK(again);
  ASSERT_OK((*again)->Publish({&master, 1}, 3));
  const auto next = (*subscriber)->LoadInto({&target, 1}, {.newer_than = 2});
  ASSERT_OK(next);
  EXPECT_EQ(next->number(), 1U);
  EXPECT_NE(next->ledger_id(), old->ledger_id());

  const v1::VersionIdentity lost = IdentityOf(*old);
  EXPECT_TRUE(absl::IsNotFound(
      (*subscriber)
          ->LoadInto({&target, 1}, {.version = 2, .identity = lost})
          .status()));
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

TEST_P(Client, AnFp16RunFillsOnlyFp16Tensors) {
  const std::vector<float> masters = {1 + 0x1p-10F, -65519.996F, 0x1p-24F};
  const MasterTensor master = {"w", Dtype::kFloat32, {3}, masters.data()};
  const auto publisher = Publisher::Connect(
      {.connect = Options(), .settings = {.mode = Mode::kFp16}});
  ASSERT_OK(publisher);
  ASSERT_OK((*publisher)->Publish({&master, 1}, 1));

  const auto subscriber = Subscriber::Connect({.connect = Options()});
  ASSERT_OK(subscriber);
  std::vector<uint16_t> served(3);
  TargetTensor target = {"w", Dtype::kBfloat16, {3}, served.data()};
  EXPECT_THAT(MessageOf((*subscriber)->LoadInto({&target, 1}).status()),
              ::testing::HasSubstr("served as float16 [3], not bfloat16 [3]"));
  target.dtype = Dtype::kFloat16;
  ASSERT_OK((*subscriber)->LoadInto({&target, 1}));
  EXPECT_EQ(served, (std::vector<uint16_t>{0x3C01, 0xFBFF, 0x0001}));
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

TEST_P(Client, StridesTiesAndRefusals) {
  const std::vector<float> transposed = {1, 4, 2, 5, 3, 6};
  MasterTensor head = {"head", Dtype::kFloat32, {2, 3}, transposed.data(),
                       {},     {4, 8}};
  MasterTensor embedding = head;
  embedding.name = "w";
  const auto publisher = *Publisher::Connect({Options()});
  const auto version = publisher->Publish(std::vector{head, embedding}, 1);
  ASSERT_OK(version);
  EXPECT_EQ(version->tensors(), 1);

  head.strides = {4};
  EXPECT_TRUE(FailsWith(publisher->Publish({&head, 1}, 2),
                        "1 stride for 2 dimensions"));
  std::vector<float> bad(6, std::numeric_limits<float>::infinity());
  embedding.data = bad.data();
  EXPECT_TRUE(
      FailsWith(publisher->Publish({&embedding, 1}, 2), "infinity at index 0"));

  const auto subscriber = *Subscriber::Connect({Options()});
  std::vector<uint16_t> bits(6);
  TargetTensor target = {"head", Dtype::kFloat16, {2, 3}, bits.data()};
  EXPECT_TRUE(
      FailsWith(subscriber->LoadInto({&target, 1}), "served as bfloat16"));
  target.dtype = Dtype::kBfloat16;
  ASSERT_OK(subscriber->LoadInto({&target, 1}));
  EXPECT_EQ(bits, Expected({1, 2, 3, 4, 5, 6}, 1));
  EXPECT_EQ(subscriber->held(), 1);
}

TEST_P(Client, BothEndsCarryOnAfterTheSidecarIsKilled) {
  Random random(1);
  const std::vector<float> masters = AnyMasters(random, 3000);
  const MasterTensor tensor = {"w", Dtype::kFloat32, {3000}, masters.data()};
  std::vector<uint16_t> bits(3000);
  const TargetTensor target = {"w", Dtype::kBfloat16, {3000}, bits.data()};
  const auto publisher = *Publisher::Connect({Options()});
  const auto subscriber = *Subscriber::Connect({Options()});
  for (uint64_t step = 1; step <= 3; ++step) {
    const auto version = publisher->Publish({&tensor, 1}, step);
    ASSERT_OK(version);
    EXPECT_EQ(version->number(), step);
    EXPECT_EQ(version->epoch(), 1);
    ASSERT_OK(subscriber->LoadInto({&target, 1}));
    EXPECT_EQ(bits, Expected(masters, step));
    sidecar_.Restart();
  }
}

TEST_P(Client, AStoppedSidecarIsADeadlineNotAHang) {
  const auto publisher = *Publisher::Connect({Options(0.1)});
  sidecar_.Signal(SIGSTOP);
  const float master = 1;
  const MasterTensor tensor = {"w", Dtype::kFloat32, {}, &master};
  const auto result = publisher->Publish({&tensor, 1}, 1);
  EXPECT_TRUE(FailsWith(result, "s for the sidecar at " + sidecar_.address()));
  EXPECT_TRUE(absl::IsDeadlineExceeded(result.status()));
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
