// Unix sockets that carry a short message and perhaps a file descriptor.
// A name that starts with '@' is in Linux's abstract namespace.
#ifndef UNSTICK_BASE_UNIX_SOCKET_H_
#define UNSTICK_BASE_UNIX_SOCKET_H_

#include <string>
#include <string_view>

#include "base/file.h"
#include "base/status.h"

namespace unstick {

// Does not block in accept.
absl::StatusOr<Descriptor> ListenForPackets(std::string_view name);

// Calls on the socket time out after a few seconds.
absl::StatusOr<Descriptor> ConnectForPackets(std::string_view name);

// Whether some process listens at the path, with any type of socket.
bool IsSocketInUse(std::string_view path);

struct Packet {
  std::string text;
  Descriptor attached;
};

absl::Status SendPacket(int socket, std::string_view text, int attached = -1);
// Its text is empty if the peer has closed the socket.
absl::StatusOr<Packet> ReceivePacket(int socket, size_t longest = 128);

}  // namespace unstick

#endif  // UNSTICK_BASE_UNIX_SOCKET_H_
