// Stops this process at a named point that the harness has armed, by making a
// file of that name in $FAULT_POINTS. The harness then does the damage.
#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <string>

namespace {

// Once a second. Unlike the resident size, it leaves out the room that the
// allocator keeps for each thread.
void NoteHeap(const std::string& folder) {
  static std::atomic<time_t> noted = 0;
  const time_t now = std::time(nullptr);
  if (noted.exchange(now) == now) return;
  const struct mallinfo2 heap = mallinfo2();
  const std::string path = folder + "/heap@" + std::to_string(getpid());
  const std::string draft = path + ".new";
  // A link's text is written whole, and needs no descriptor.
  if (symlink(std::to_string(heap.uordblks + heap.hblkhd).c_str(),
              draft.c_str()) == 0) {
    std::rename(draft.c_str(), path.c_str());
  }
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void unstick_fault_point(
    const char* name) {
  static const char* const folder = std::getenv("FAULT_POINTS");
  if (folder == nullptr) return;
  NoteHeap(folder);
  const std::string armed = std::string(folder) + "/" + name;
  const std::string reached = armed + "@" + std::to_string(getpid());
  // Of all threads and processes, only one can take the file.
  if (std::rename(armed.c_str(), reached.c_str()) == 0) std::raise(SIGSTOP);
}
