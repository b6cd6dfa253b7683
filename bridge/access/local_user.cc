#include "bridge/access/local_user.h"

#include <arpa/inet.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "base/file.h"

namespace unstick {
namespace {

bool ToNumber(std::string host, int family, void* number) {
  if (host == "localhost") host = family == AF_INET ? "127.0.0.1" : "::1";
  if (host.starts_with('[')) host = host.substr(1, host.size() - 2);
  return inet_pton(family, host.c_str(), number) == 1;
}

}  // namespace

std::optional<uid_t> UserBehind(const Address& client, const Address& server) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } question = {};
  question.header.nlmsg_len = sizeof(question);
  question.header.nlmsg_type = SOCK_DIAG_BY_FAMILY;
  question.header.nlmsg_flags = NLM_F_REQUEST;
  const int family = client.host.starts_with('[') ? AF_INET6 : AF_INET;
  question.body.sdiag_family = family;
  question.body.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& wanted = question.body.id;
  wanted.idiag_sport = htons(client.port);
  wanted.idiag_dport = htons(server.port);
  wanted.idiag_cookie[0] = wanted.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
  if (!ToNumber(client.host, family, wanted.idiag_src) ||
      !ToNumber(server.host, family, wanted.idiag_dst)) {
    return std::nullopt;
  }

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } answer = {};
  const Descriptor kernel(
      socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  // A socket that is closing shows as root's, and where there is no connection
  // the kernel answers with a listener.
  if (send(kernel.get(), &question, sizeof(question), 0) < 0 ||
      recv(kernel.get(), &answer, sizeof(answer), MSG_DONTWAIT) !=
          sizeof(answer) ||
      answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY ||
      answer.body.idiag_state != TCP_ESTABLISHED) {
    return std::nullopt;
  }
  return answer.body.idiag_uid;
}

}  // namespace unstick
