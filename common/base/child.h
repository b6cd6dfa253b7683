// The start of a hidden command, which only `unstick` itself runs.
#ifndef UNSTICK_BASE_CHILD_H_
#define UNSTICK_BASE_CHILD_H_

#include <functional>

namespace unstick {

// Names the process, and ends it when the other end of `socket` closes. If
// that is no socket, it prints `refusal` and exits.
void AttachToParent(int socket, const char* name, const char* refusal);

// How long a child may take over `last_work`.
inline constexpr unsigned kLastWorkSeconds = 2;

// It is done when the process ends by ExitChild, or because of its parent.
void BeforeChildExits(std::function<void()> last_work);
// From any thread.
[[noreturn]] void ExitChild(int code);

}  // namespace unstick

#endif  // UNSTICK_BASE_CHILD_H_
