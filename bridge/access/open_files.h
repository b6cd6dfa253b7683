// How a server shares out its limit on open files, so that neither clients nor
// finished runs can take those that a commit needs.
#ifndef UNSTICK_BRIDGE_ACCESS_OPEN_FILES_H_
#define UNSTICK_BRIDGE_ACCESS_OPEN_FILES_H_

#include <sys/resource.h>

#include <algorithm>
#include <cstdint>

namespace unstick {

struct OpenFiles {
  // The limit may be changed from outside.
  static OpenFiles Now() {
    rlimit now = {};
    getrlimit(RLIMIT_NOFILE, &now);
    return {now.rlim_cur};
  }

  // A new descriptor has the lowest number that is free. So if connections are
  // refused those from here on, that many are left for all else.
  uint64_t FirstReserved() const { return limit - limit / 4; }
  // Each has a connection and a buffer. A full server can still be asked why.
  uint64_t MostSessions() const {
    constexpr uint64_t kServersOwn = 64;
    return std::max<uint64_t>((limit - std::min(limit, kServersOwn)) / 3, 2);
  }
  // Each has a buffer, and a lock on its files.
  uint64_t MostRuns() const { return limit / 8; }

  uint64_t limit;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ACCESS_OPEN_FILES_H_
