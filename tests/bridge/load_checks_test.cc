#include "bridge/sidecar/load_checks.h"

#include "bridge/sidecar/load_timer.h"
#include "model/selection.h"
#include "proto/convert.h"
#include "tests/support/status.h"

namespace unstick::testing {
namespace {

class LoadChecksTest : public ::testing::Test {
 protected:
  LoadChecksTest() {
    definition_->manifest = Manifest({Tensor{"a", {4}}, Tensor{"b", {4}}});
    slices_ = Slices::Match(definition_, std::make_shared<Layout>(
                                             WholeModel(definition_->manifest)))
                  .value();
    committed_[0].Add(1);
    committed_[1].Add(2);
    slices_.Begin(committed_, /*skip=*/false, {});
  }

  absl::StatusOr<std::vector<bool>> Check(v1::Verification verification,
                                          const std::vector<Digest>& digests) {
    v1::Acknowledge acknowledge;
    acknowledge.set_verification(verification);
    acknowledge.set_digests(ToBytes(digests));
    return WrongSlices(acknowledge, slices_);
  }

  std::shared_ptr<Definition> definition_ = std::make_shared<Definition>();
  std::vector<Digest> committed_ = std::vector<Digest>(2);
  Slices slices_;
};

TEST_F(LoadChecksTest, DigestsAreHeldToThoseThatWereCommitted) {
  EXPECT_EQ(Check(v1::VERIFICATION_READ_BACK, committed_).value(),
            std::vector({false, false}));
  EXPECT_EQ(Check(v1::VERIFICATION_RECEIVED, {committed_[0], Digest()}).value(),
            std::vector({false, true}));
  EXPECT_TRUE(Check(v1::VERIFICATION_UNVERIFIED, {}).value().empty());
  EXPECT_TRUE(FailsWith(Check(v1::VERIFICATION_READ_BACK, {}), "digests"));
  EXPECT_TRUE(FailsWith(Check(v1::VERIFICATION_UNSPECIFIED, committed_),
                        "must say how"));
}

TEST_F(LoadChecksTest, ALoadThatSkipsMustBeReadBack) {
  slices_.MarkHeld();
  slices_.Begin(committed_, /*skip=*/true, {});
  ASSERT_OK(Check(v1::VERIFICATION_READ_BACK, committed_));
  EXPECT_TRUE(
      FailsWith(Check(v1::VERIFICATION_RECEIVED, committed_), "by read-back"));
}

TEST(LoadReportTest, NamesTheLastPartsVersionUnlessTheSessionIsNew) {
  v1::LoadReport report;
  ASSERT_OK(CheckLoadReport(report, 3));
  report.set_version(3);
  ASSERT_OK(CheckLoadReport(report, 3));
  ASSERT_OK(CheckLoadReport(report, std::nullopt));
  EXPECT_TRUE(FailsWith(CheckLoadReport(report, 4), "not the last one"));
  EXPECT_TRUE(FailsWith(CheckLoadReport(report, 0), "not the last one"));
}

TEST(LoadReportTest, WrongWeightsAreKnownByTheirWordsToo) {
  v1::LoadReport report;
  report.set_error("wrong weights: 'a' differs");
  v1::SubscriberStatus status;
  ShowLoadReport(report, status);
  EXPECT_TRUE(status.report().wrong_weights());
  EXPECT_EQ(status.wrong_weights(), "'a' differs");
  EXPECT_EQ(status.verification(), v1::VERIFICATION_UNVERIFIED);
}

TEST(LoadTimerTest, PartsAddUpAndNoStageTakesMoreThanThereWas) {
  const auto at = [](int seconds) {
    return Clock::time_point(std::chrono::seconds(seconds));
  };
  LoadTimer timer;
  timer.NoteOffer(at(0));
  timer.NoteAcknowledge(/*transfer_seconds=*/2, /*verify_seconds=*/3, at(10),
                        at(11));
  timer.NoteOffer(at(20));
  timer.NoteAcknowledge(/*transfer_seconds=*/1, /*verify_seconds=*/99, at(24),
                        at(24));
  EXPECT_EQ(timer.stages().transfer(), 2 + 1);
  EXPECT_EQ(timer.stages().load(), 5 + 0);
  EXPECT_EQ(timer.stages().verify(), 4 + 3);
}

}  // namespace
}  // namespace unstick::testing
