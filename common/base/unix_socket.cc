#include "base/unix_socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstring>

namespace unstick {
namespace {

// bind or connect.
template <typename Call>
bool CallWithName(Call call, int socket, std::string_view name) {
  sockaddr_un address = {};
  address.sun_family = AF_UNIX;
  if (name.empty() || name.size() >= sizeof(address.sun_path)) {
    errno = ENAMETOOLONG;
    return false;
  }
  std::copy(name.begin(), name.end(), address.sun_path);
  if (name[0] == '@') address.sun_path[0] = '\0';
  return TEMP_FAILURE_RETRY(
             call(socket, reinterpret_cast<const sockaddr*>(&address),
                  offsetof(sockaddr_un, sun_path) + name.size())) == 0;
}

Descriptor NewSocket(int flags) {
  return Descriptor(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0));
}

}  // namespace

absl::StatusOr<Descriptor> ListenForPackets(std::string_view name) {
  Descriptor fd = NewSocket(SOCK_NONBLOCK);
  if (!fd.valid() || !CallWithName(bind, fd.get(), name) ||
      listen(fd.get(), SOMAXCONN) != 0) {
    return SystemError("cannot listen on", name);
  }
  return fd;
}

absl::StatusOr<Descriptor> ConnectForPackets(std::string_view name) {
  Descriptor fd = NewSocket(0);
  const timeval limit = {.tv_sec = 5, .tv_usec = 0};
  if (!fd.valid() ||
      setsockopt(fd.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit)) !=
          0 ||
      setsockopt(fd.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit)) !=
          0 ||
      !CallWithName(connect, fd.get(), name)) {
    return SystemError("cannot connect to", name);
  }
  return fd;
}

bool IsSocketInUse(std::string_view path) {
  const Descriptor fd = NewSocket(SOCK_NONBLOCK);
  return CallWithName(connect, fd.get(), path) ||
         (errno != ECONNREFUSED && errno != ENOENT);
}

absl::Status SendPacket(int socket, std::string_view text, int attached) {
  iovec data = {const_cast<char*>(text.data()), text.size()};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message = {};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  if (attached >= 0) {
    message.msg_control = control;
    message.msg_controllen = sizeof(control);
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof(int));
    std::memcpy(CMSG_DATA(header), &attached, sizeof(int));
  }
  if (TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL)) < 0) {
    return SystemError("cannot write to", "a Unix socket");
  }
  return absl::OkStatus();
}

absl::StatusOr<Packet> ReceivePacket(int socket, size_t longest) {
  std::string text(longest, '\0');
  iovec data = {text.data(), text.size()};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message = {};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  message.msg_control = control;
  // Without the padding: the kernel then drops a second descriptor itself.
  message.msg_controllen = CMSG_LEN(sizeof(int));
  ssize_t size = 0;
  // If the peer closed with packets unread, the kernel says so once, ahead of
  // the peer's last words.
  do {
    size = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
  } while (size < 0 && (errno == EINTR || errno == ECONNRESET));
  if (size < 0) return SystemError("no answer on", "a Unix socket");

  Packet packet = {text.substr(0, size), Descriptor()};
  const cmsghdr* header = CMSG_FIRSTHDR(&message);
  if (header != nullptr && header->cmsg_type == SCM_RIGHTS &&
      header->cmsg_len == CMSG_LEN(sizeof(int))) {
    int attached = -1;
    std::memcpy(&attached, CMSG_DATA(header), sizeof(int));
    packet.attached = Descriptor(attached);
  }
  return packet;
}

}  // namespace unstick
