#include "clients/cpp/mismatch.h"

#include <cmath>
#include <limits>
#include <vector>

#include "clients/cpp/publisher.h"
#include "tests/support/sidecar_process.h"
#include "tests/support/status.h"
#include "unstick/v1/stats.pb.h"

namespace unstick::testing {
namespace {

class MismatchReport : public ::testing::Test {
 protected:
  void SetUp() override {
    const ConnectOptions options = {.address = sidecar_.address(),
                                    .connect_timeout = 20};
    const auto publisher = Publisher::Connect({.connect = options});
    ASSERT_OK(publisher);
    const float weight = 0.02F;
    const MasterTensor master = {"w", Dtype::kFloat32, {1}, &weight};
    ASSERT_OK((*publisher)->Publish({&master, 1}, 1));
    ASSERT_OK((*publisher)->Publish({&master, 1}, 2));
    auto connection = Connection::Open(options);
    ASSERT_OK(connection);
    connection_ = *std::move(connection);
  }

  absl::Status Report(const std::vector<SampledSequence>& sequences,
                      const MismatchOptions& options = {.trainer_version = 2}) {
    return ReportMismatch(*connection_, sequences, options);
  }

  std::vector<v1::Mismatch> Figures() {
    const auto page = connection_->GetStats({});
    if (!page.ok()) {
      ADD_FAILURE() << page.status();
      return {};
    }
    const auto& by_lag = page->versions(0).mismatch();
    return {by_lag.begin(), by_lag.end()};
  }

  SidecarProcess sidecar_;
  std::unique_ptr<Connection> connection_;
};

TEST_F(MismatchReport, AVersionOfAnotherLedgerHasNoLagAndTakesNoReport) {
  v1::VersionIdentity foreign;
  foreign.set_ledger_id("another");
  const std::vector<float> tokens = {-1};
  EXPECT_TRUE(absl::IsNotFound(
      Report({{tokens, tokens}},
             {.trainer_version = 2, .trainer_identity = foreign})));
  ASSERT_OK(Report({{tokens, tokens, {}, 2, foreign}}));
  const std::vector<v1::Mismatch> figures = Figures();
  ASSERT_EQ(figures.size(), 1U);
  EXPECT_FALSE(figures[0].has_lag());
}

TEST_F(MismatchReport, IsMaskedAndKeptApartByLag) {
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const std::vector<float> trainer = {-1, -2, -3, nan};
  const std::vector<float> rollout = {-1.5, -1, -9, -1};
  const std::vector<uint8_t> mask = {1, 1, 0, 1};
  ASSERT_OK(Report({{trainer, rollout},
                    {trainer, rollout, mask, 2},
                    {trainer, trainer, {}, 1}},
                   {.trainer_version = 2, .temperature = 0.7}));

  const std::vector<v1::Mismatch> figures = Figures();
  ASSERT_EQ(figures.size(), 3);
  EXPECT_EQ(figures[0].tokens(), 2);
  EXPECT_EQ(figures[0].non_finite(), 1);
  EXPECT_EQ(figures[0].temperature(), 0.7);
  EXPECT_NEAR(figures[0].k3(), (std::exp(0.5) + std::exp(-1) - 1.5) / 2, 1e-12);
  EXPECT_EQ(figures[1].lag(), 1);
  EXPECT_EQ(figures[1].k3(), 0);
  EXPECT_FALSE(figures[2].has_lag());
  EXPECT_EQ(figures[2].log_probability_gap_max(), 6);
}

TEST_F(MismatchReport, IsSplitAndCountsOnceAcrossARestart) {
  const std::vector<float> trainer(600'000, -1);
  const std::vector<float> rollout(600'000, -1.25);
  const std::vector<SampledSequence> sequences(3, {trainer, rollout, {}, 2});
  const MismatchOptions options = {
      .trainer_version = 2, .id = "a", .retry_timeout = 60};
  ASSERT_OK(Report(sequences, options));
  sidecar_.Restart();
  ASSERT_OK(Report(sequences, options));

  const std::vector<v1::Mismatch> figures = Figures();
  ASSERT_EQ(figures.size(), 1);
  EXPECT_EQ(figures[0].reports(), 2);
  EXPECT_EQ(figures[0].tokens(), 1'800'000);
  EXPECT_EQ(figures[0].k1(), -0.25);
}

TEST_F(MismatchReport, IsRefusedWithTheCause) {
  const std::vector<float> one = {-1};
  const std::vector<float> two = {-1, -1};
  const std::vector<uint8_t> mask = {1};
  EXPECT_TRUE(FailsWith(Report({{one, one}, {one, two}}), "sequence 1 has 1"));
  EXPECT_TRUE(FailsWith(Report({{two, two, mask}}), "but a mask of 1"));
  EXPECT_TRUE(FailsWith(Report({{one, one, {}, 0}}), "must be 1 or more"));
  EXPECT_TRUE(FailsWith(Report({{one, one, {}, 3}}), "3 does not exist"));
  EXPECT_TRUE(FailsWith(Report({{one, one}}, {}), "the trainer's version"));
  EXPECT_TRUE(Figures().empty());
}

}  // namespace
}  // namespace unstick::testing
