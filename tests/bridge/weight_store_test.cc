#include "bridge/sidecar/weight_store.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "bridge/device/cpu_device.h"
#include "tests/support/random.h"
#include "tests/support/status.h"

namespace unstick::testing {
namespace {

constexpr uint64_t kBytes = 4096;

class WeightStoreTest : public ::testing::Test {
 protected:
  void Announce() {
    retain_.set_revision(++numbers_);
    store_.Apply(retain_);
  }

  absl::StatusOr<double> Prepare(const std::string& run) {
    retain_.set_run(run);
    retain_.set_open(++numbers_);
    Announce();
    return store_.PrepareDraft(
        run, retain_.open(), storage_, Clock::now(), [] { return false; },
        [&](uint64_t draft) { evicted_.insert(draft); });
  }

  // Opens a draft and fills it with its number.
  void Draft() {
    const size_t evictions = evicted_.size();
    const absl::StatusOr<double> waited = Prepare("r");
    ASSERT_OK(waited);
    // With no patience, only a draft that evicts another was held up.
    ASSERT_EQ(*waited > 0, evicted_.size() > evictions);
    if (*waited > 0) {
      ASSERT_LT(store_.SpareBytes(Location::kHost), kBytes);
    }
    const auto access = store_.AccessDraft("r", retain_.open());
    ASSERT_OK(access);
    std::memset(access->draft->buffer->data(), static_cast<int>(retain_.open()),
                kBytes);
  }

  void Commit(bool lease_the_last) {
    Draft();
    if (lease_the_last) retain_.add_leased(retain_.current());
    retain_.set_current(retain_.open());
    retain_.clear_open();
    Announce();
  }

  bool Holds(uint64_t draft) {
    const auto pin = store_.Access("r", draft);
    if (!pin.ok()) return false;
    const std::byte* data = (*pin)->buffer->data();
    EXPECT_EQ(std::count(data, data + kBytes, static_cast<std::byte>(draft)),
              kBytes);
    return true;
  }

  std::unique_ptr<Device> device_ = *MakeCpuDevice(1);
  WeightStore store_{*device_, {.budget = 100 * kBytes}};
  std::shared_ptr<const Storage> storage_ =
      std::make_shared<Storage>(Storage{{}, {{}, kBytes}});
  v1::Retain retain_;
  uint64_t numbers_ = 0;
  std::set<uint64_t> evicted_;
};

// The parameter is how many extra buffers the budget has room for.
class WeightStoreRoomTest : public WeightStoreTest,
                            public ::testing::WithParamInterface<uint64_t> {};
INSTANTIATE_TEST_SUITE_P(, WeightStoreRoomTest, ::testing::Values(0, 2));

TEST_P(WeightStoreRoomTest, ALeasedVersionIsKeptOrReportedEvictedAtTheLimit) {
  Random random(1);
  Commit(false);
  const uint64_t most = (3 + GetParam()) * kBytes;
  const auto rest = store_.SetAside(100 * kBytes - most);
  ASSERT_NE(rest, nullptr);
  int kept = 0;
  for (int turn = 0; turn < 5000; ++turn) {
    if (random.OneIn(2)) {
      Commit(random.OneIn(2));
    } else if (random.OneIn(2)) {
      Draft();
      retain_.clear_open();
    } else if (!retain_.leased().empty()) {
      retain_.mutable_leased()->erase(retain_.leased().begin());
    }
    Announce();
    for (uint64_t draft : retain_.leased()) {
      ASSERT_NE(Holds(draft), evicted_.contains(draft));
      kept += Holds(draft) ? 1 : 0;
    }
    ASSERT_TRUE(Holds(retain_.current()));
    ASSERT_LE(store_.BytesInUse(), most);
  }
  EXPECT_GT(kept, 50);
  EXPECT_GT(evicted_.size(), 5);
}

TEST_F(WeightStoreTest, OnlyLeasesTakeExtraBuffersAndTheOldestIsEvicted) {
  for (int i = 0; i < 10; ++i) Commit(false);
  EXPECT_LE(store_.BytesInUse(), 3 * kBytes);
  for (int i = 0; i < 99; ++i) Commit(true);
  EXPECT_EQ(store_.BytesInUse(), 100 * kBytes);
  EXPECT_TRUE(evicted_.empty());
  Commit(true);
  EXPECT_EQ(evicted_, std::set{retain_.leased(0)});
}

TEST_F(WeightStoreTest, WhatIsSetAsideYieldsToALaterPublisher) {
  auto most = store_.SetAside(98 * kBytes);
  ASSERT_NE(most, nullptr);
  EXPECT_EQ(store_.SetAside(2 * kBytes + 1), nullptr);
  EXPECT_EQ(store_.SpareBytes(Location::kHost), 2 * kBytes);
  EXPECT_FALSE(store_.IsOverdrawn());
  ASSERT_OK(Prepare("r"));
  EXPECT_TRUE(store_.IsOverdrawn());
  EXPECT_EQ(store_.SpareBytes(Location::kHost), 0);
  most = nullptr;
  EXPECT_FALSE(store_.IsOverdrawn());
  EXPECT_EQ(store_.SpareBytes(Location::kHost), 97 * kBytes);
}

TEST_F(WeightStoreTest, AWriterOfAnEndedDraftCannotReachTheNextOne) {
  Draft();
  const uint64_t ended = retain_.open();
  const auto stale = store_.AccessDraft("r", ended);
  Draft();
  EXPECT_FALSE(store_.AccessDraft("r", ended).ok());
  EXPECT_NE(store_.AccessDraft("r", retain_.open())->draft->buffer,
            stale->draft->buffer);
}

TEST_F(WeightStoreTest, NewsThatComesLateOrFromAnotherTermChangesNothing) {
  Commit(false);
  v1::Retain late = retain_;
  Commit(false);
  store_.Apply(late);
  late.set_revision(uint64_t{7} << 32);
  store_.Apply(late);
  Draft();
  EXPECT_TRUE(Holds(retain_.current()));
  store_.StartTerm(7);
  EXPECT_EQ(store_.BytesInUse(), 0);
}

TEST_F(WeightStoreTest, RunsShareOneBudget) {
  std::vector<std::shared_ptr<const void>> publishers;
  for (int i = 0; i < 33; ++i) {
    publishers.push_back(store_.AddPublisher(std::to_string(i)));
    ASSERT_OK(Prepare(std::to_string(i)));
  }
  EXPECT_TRUE(FailsWith(Prepare("r"), "--memory-budget"));
  publishers[0] = nullptr;
  ASSERT_OK(Prepare("r"));
}

TEST_F(WeightStoreTest, ClientsCanNeitherWriteNorShrinkAVersion) {
  const auto buffer =
      *device_->Allocate(kBytes, Location::kHost, ClientAccess::kReadOnly);
  EXPECT_EQ(mmap(nullptr, kBytes, PROT_WRITE, MAP_SHARED, buffer->fd(), 0),
            MAP_FAILED);
  EXPECT_EQ(write(buffer->fd(), "x", 1), -1);
  const auto ring =
      *device_->Allocate(kBytes, Location::kHost, ClientAccess::kWritable);
  for (int fd : {buffer->fd(), ring->fd()}) EXPECT_EQ(ftruncate(fd, 0), -1);
}

}  // namespace
}  // namespace unstick::testing
