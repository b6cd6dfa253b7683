#include "bridge/sidecar/weight_store.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "bridge/device/cpu_device.h"
#include "tests/support/random.h"
#include "tests/support/status.h"

namespace unstick::testing {
namespace {

constexpr uint64_t kBytes = 4096;

class WeightStoreTest : public ::testing::Test {
 protected:
  // Opens a draft and fills it with the next version's number.
  void Draft() {
    store_.OpenDraft("r", ++draft_, definition_);
    ASSERT_OK(
        store_.PrepareDraft("r", draft_, Clock::now(), [] { return false; }));
    const auto access = store_.AccessDraft("r", draft_);
    ASSERT_OK(access);
    std::memset(access->draft->data(), static_cast<int>(version_ + 1), kBytes);
  }

  void Commit() {
    Draft();
    v1::Version version;
    version.set_run("r");
    version.set_number(++version_);
    store_.InstallDraft(version, {});
  }

  std::unique_ptr<Device> device_ = *MakeCpuDevice(1);
  WeightStore store_{*device_, 100 * kBytes, 0};
  std::shared_ptr<const Definition> definition_ = std::make_shared<Definition>(
      Definition{{}, {}, Manifest({{"w", {kBytes}, Dtype::kUint8}}), {}});
  uint64_t draft_ = 0;
  uint64_t version_ = 0;
};

TEST_F(WeightStoreTest, AValidLeaseAlwaysSeesItsOwnVersionInThreeBuffers) {
  Random random(1);
  std::vector<std::unique_ptr<WeightStore::Lease>> leases(4);
  int valid = 0;
  int ended = 0;
  Commit();
  for (int turn = 0; turn < 5000; ++turn) {
    auto& lease = leases[random.Between(0, leases.size() - 1)];
    switch (random.Between(0, 4)) {
      case 0:
        Commit();
        break;
      case 1:
        Draft();
        store_.DiscardDraft("r");
        break;
      case 2:
        lease = store_.LeaseVersion("r", version_ - random.Between(0, 1), 1000);
        break;
      case 3:
        lease = nullptr;
        break;
      default:
        if (lease == nullptr) break;
        const auto pin = lease->Access();
        ++(pin.ok() ? valid : ended);
        if (!pin.ok()) break;
        const auto mark =
            static_cast<std::byte>(lease->version().record.number());
        ASSERT_EQ(std::count((*pin)->data(), (*pin)->data() + kBytes, mark),
                  kBytes);
    }
    ASSERT_TRUE(store_.Holds("r", version_));
    ASSERT_LE(store_.BytesInUse(), 3 * kBytes);
  }
  EXPECT_GT(valid, 50);
  EXPECT_GT(ended, 5);
}

TEST_F(WeightStoreTest, AWriterOfAnEndedDraftCannotReachTheNextOne) {
  Draft();
  const auto stale = store_.AccessDraft("r", draft_);
  store_.DiscardDraft("r");
  Draft();
  EXPECT_FALSE(store_.AccessDraft("r", draft_ - 1).ok());
  EXPECT_NE(store_.AccessDraft("r", draft_)->draft->data(),
            stale->draft->data());
}

TEST_F(WeightStoreTest, RunsShareOneBudget) {
  for (int i = 0; i < 33; ++i) {
    ASSERT_OK(store_.Reserve(std::to_string(i), definition_->manifest, 1));
  }
  EXPECT_TRUE(FailsWith(store_.Reserve("r", definition_->manifest, 1),
                        "--memory-budget"));
  store_.Unreserve("0");
  ASSERT_OK(store_.Reserve("r", definition_->manifest, 1));
}

TEST_F(WeightStoreTest, ClientsCanNeitherWriteNorShrinkAVersion) {
  const auto buffer = *device_->Allocate(kBytes, ClientAccess::kReadOnly);
  EXPECT_EQ(mmap(nullptr, kBytes, PROT_WRITE, MAP_SHARED, buffer->fd(), 0),
            MAP_FAILED);
  EXPECT_EQ(write(buffer->fd(), "x", 1), -1);
  const auto ring = *device_->Allocate(kBytes, ClientAccess::kWritable);
  for (int fd : {buffer->fd(), ring->fd()}) EXPECT_EQ(ftruncate(fd, 0), -1);
}

}  // namespace
}  // namespace unstick::testing
