#include "bridge/sidecar/delta_choice.h"

#include <gtest/gtest.h>

namespace unstick {
namespace {

// Of 160 loads of a GB, which take that many seconds either way.
int LoadsWithDeltas(DeltaChoice& choice, double whole, double with_deltas) {
  int count = 0;
  for (int load = 0; load < 160; ++load) {
    const bool deltas = choice.Worthwhile();
    choice.Note(deltas, 1'000'000'000, deltas ? with_deltas : whole);
    count += deltas ? 1 : 0;
  }
  return count;
}

TEST(DeltaChoice, TakesTheFasterWayAndFollowsChanges) {
  DeltaChoice choice;
  EXPECT_EQ(LoadsWithDeltas(choice, 0.5, 0.1), 0);
  choice = {};
  EXPECT_EQ(LoadsWithDeltas(choice, 80, 6), 159);
  EXPECT_LE(LoadsWithDeltas(choice, 80, 90), 12);
  EXPECT_GE(LoadsWithDeltas(choice, 80, 60), 130);
  EXPECT_LE(LoadsWithDeltas(choice, 2, 60), 27);
}

TEST(DeltaChoice, LearnsNothingFromASmallLoad) {
  DeltaChoice choice;
  choice.Note(false, 1000, 1);
  EXPECT_FALSE(choice.Worthwhile());
}

}  // namespace
}  // namespace unstick
