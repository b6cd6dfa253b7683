#include "bridge/access/gate.h"

#include <absl/cleanup/cleanup.h>
#include <gtest/gtest.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <string>

#include "base/text.h"

namespace unstick {
namespace {

TEST(Gate, EndsNoSessionForAFileThatIsHalfWritten) {
  const std::string path = ::testing::TempDir() + "tokens-" + RandomId();
  const absl::Cleanup tidy = [&] { std::filesystem::remove(path); };
  const std::string first = std::string(32, 'a') + " admin\n";
  const std::string token(32, 'b');
  const std::string both = first + token + " read\n";
  std::ofstream(path) << both;
  const auto gate = Gate::Open({.tokens_file = path});
  ASSERT_TRUE(gate.ok()) << gate.status();

  Clock::time_point now = Clock::now();
  const auto settles = [&](const std::string& text) {
    std::ofstream(path) << text;
    return (*gate)->Refresh(now += std::chrono::seconds(1));
  };
  const auto knows_token = [&] {
    return (*gate)->Check({}, "Bearer " + token, Right::kRead).ok();
  };
  EXPECT_FALSE(settles(both));
  EXPECT_FALSE(settles(first));
  EXPECT_FALSE(settles(first + "bbb"));  // A mistake settles nothing.
  EXPECT_FALSE(settles(both));
  EXPECT_TRUE(settles(both));
  EXPECT_TRUE(knows_token());

  EXPECT_FALSE(settles(first));
  EXPECT_TRUE(settles(first));
  EXPECT_FALSE(knows_token());
  EXPECT_FALSE(settles(first));
}

}  // namespace
}  // namespace unstick
