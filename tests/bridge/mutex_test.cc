#include "base/mutex.h"

#include <gtest/gtest.h>

#include <thread>

namespace unstick {
namespace {

TEST(MutexTest, AwaitLetsAnotherThreadMakeItsConditionTrue) {
  Mutex mutex;
  bool ready = false;
  std::jthread other;  // It is joined after the lock.
  const MutexLock lock(mutex);
  other = std::jthread([&] {
    const MutexLock theirs(mutex);
    ready = true;
    mutex.NotifyAll();
  });
  EXPECT_TRUE(mutex.Await(After(60), [&] { return ready; }));
}

TEST(MutexTest, AwaitEndsAtTheDeadlineOrWhenCancelledUnlessItIsDone) {
  Mutex mutex;
  const MutexLock lock(mutex);
  const auto yes = [] { return true; };
  const auto no = [] { return false; };
  EXPECT_FALSE(mutex.Await(After(0.001), no));
  EXPECT_FALSE(mutex.Await(After(0.001), no, no));
  int asked = 0;
  const auto second_time = [&] { return ++asked == 2; };
  EXPECT_FALSE(mutex.Await(After(3600), second_time, no));
  EXPECT_EQ(asked, 2);
  EXPECT_TRUE(mutex.Await(After(-1), yes, yes));
}

TEST(MutexTest, UnlockedLetsGoOnlyMeanwhile) {
  Mutex mutex;
  const auto is_free = [&] {
    bool free = false;
    std::jthread([&] {
      if (!mutex.TryLock()) return;
      free = true;
      mutex.Unlock();
    }).join();
    return free;
  };
  const MutexLock lock(mutex);
  EXPECT_TRUE(mutex.Unlocked(is_free));
  EXPECT_FALSE(is_free());
}

TEST(MutexTest, WorkIsPutOffUntilTheLastLockHasGone) {
  static int done = 0;
  done = 0;
  const auto work = [] { ++done; };
  Mutex::OutsideLocks(work);
  EXPECT_EQ(done, 1);
  Mutex outer;
  Mutex inner;
  {
    const MutexLock first(outer);
    {
      const MutexLock second(inner);
      Mutex::OutsideLocks(work);
    }
    EXPECT_EQ(done, 1);
  }
  EXPECT_EQ(done, 2);
  { const MutexLock again(outer); }
  EXPECT_EQ(done, 2);
}

TEST(MutexTest, AStopEndsASleep) {
  EXPECT_TRUE(SleepUnlessStopped(0.001, std::stop_token()));
  bool slept = true;
  {
    const std::jthread sleeper([&](const std::stop_token& stop) {
      slept = SleepUnlessStopped(3600, stop);
    });
  }
  EXPECT_FALSE(slept);
}

}  // namespace
}  // namespace unstick
