#include "base/child.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <thread>
#include <utility>

#include "base/mutex.h"

namespace unstick {
namespace {

Mutex exiting;
std::function<void()> work_before_exit ABSL_GUARDED_BY(exiting);

}  // namespace

void BeforeChildExits(std::function<void()> last_work) {
  const MutexLock lock(exiting);
  work_before_exit = std::move(last_work);
}

void ExitChild(int code) {
  exiting.LockForGood();  // Any other thread that would exit waits here.
  alarm(kLastWorkSeconds);
  if (work_before_exit) work_before_exit();
  _exit(code);
}

void AttachToParent(int socket, const char* name, const char* refusal) {
  int type = 0;
  socklen_t size = sizeof(type);
  if (getsockopt(socket, SOL_SOCKET, SO_TYPE, &type, &size) != 0) {
    std::fprintf(stderr, "unstick: %s\n", refusal);
    _exit(2);
  }
  prctl(PR_SET_NAME, name);
  // The main thread may be stuck in a transfer when the parent dies.
  std::thread([socket] {
    pollfd hang_up = {socket, POLLRDHUP, 0};
    TEMP_FAILURE_RETRY(poll(&hang_up, 1, -1));
    ExitChild(0);
  }).detach();
}

}  // namespace unstick
