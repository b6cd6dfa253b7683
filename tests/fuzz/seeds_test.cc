// Keeps the targets working between runs of the fuzzers.
#include <gtest/gtest.h>

#include "tests/fuzz/target.h"

namespace unstick::fuzz {
namespace {

TEST(FuzzTargets, AcceptTheirSeedsAndSurviveDamagedOnes) {
  ASSERT_EQ(Targets().size(), 5);
  for (const Target& target : Targets()) {
    SCOPED_TRACE(target.name);
    int refused = 0;
    for (std::string seed : target.seeds()) {
      EXPECT_TRUE(target.run(seed));
      for (size_t at = 0; at < seed.size(); at += 1 + seed.size() / 8) {
        seed[at] = static_cast<char>(~seed[at]);
        refused += target.run(seed) ? 0 : 1;
        seed[at] = static_cast<char>(~seed[at]);
      }
    }
    EXPECT_GT(refused, 0);
  }
}

}  // namespace
}  // namespace unstick::fuzz
