// Named places at which a test can kill or stall a process. The function that
// does so exists only in a library that the test preloads, so no flag, variable
// or message can set one off.
#ifndef UNSTICK_BRIDGE_FAULT_POINT_H_
#define UNSTICK_BRIDGE_FAULT_POINT_H_

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::weak]] void unstick_fault_point(const char* name);

namespace unstick {

inline void FaultPoint(const char* name) {
  if (unstick_fault_point != nullptr) unstick_fault_point(name);
}

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_FAULT_POINT_H_
