// Preloaded into a sidecar. It holds up a thread at a fault point, or at the
// point "write" before each write of weights, while $GATES has a file of that
// name. NAME.reached tells the test. NAME.once holds up only the first thread.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

void unstick_fault_point(const char* name) {
  char gate[4096];
  char reached[4200];
  snprintf(gate, sizeof(gate), "%s/%s", getenv("GATES"), name);
  snprintf(reached, sizeof(reached), "%s.reached", gate);
  char once[4200];
  snprintf(once, sizeof(once), "%s.once", gate);
  if (rename(once, reached) == 0) {
    while (access(reached, F_OK) == 0) usleep(5000);
  }
  if (access(gate, F_OK) == 0) close(creat(reached, 0600));
  while (access(gate, F_OK) == 0) usleep(5000);
}

ssize_t pwrite(int fd, const void* data, size_t size, off_t offset) {
  char link[64];
  char path[4096] = {0};
  snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
  if (readlink(link, path, sizeof(path) - 1) > 0 && strstr(path, "/partial")) {
    unstick_fault_point("write");
  }
  return syscall(SYS_pwrite64, fd, data, size, offset);
}
