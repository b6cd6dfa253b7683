#include <gtest/gtest.h>
#include <sys/socket.h>

#include "base/unix_socket.h"

namespace unstick {
namespace {

// As when a link reports its failure and ends, with commands still on their
// way.
TEST(PacketsTest, LastWordsArriveThoughThePeerLeftPacketsUnread) {
  int ends[2];
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), 0);
  const Descriptor ours(ends[0]);
  {
    const Descriptor theirs(ends[1]);
    ASSERT_TRUE(SendPacket(ours.get(), "a command").ok());
    ASSERT_TRUE(SendPacket(theirs.get(), "the cause").ok());
  }
  for (const char* expected : {"the cause", ""}) {
    const absl::StatusOr<Packet> packet = ReceivePacket(ours.get());
    ASSERT_TRUE(packet.ok()) << packet.status();
    EXPECT_EQ(packet->text, expected);
  }
}

}  // namespace
}  // namespace unstick
