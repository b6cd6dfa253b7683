// The release's number. CMake and the Python package read it from here.
#ifndef UNSTICK_BASE_RELEASE_H_
#define UNSTICK_BASE_RELEASE_H_

namespace unstick {

inline constexpr char kRelease[] = "0.1.0";

}  // namespace unstick

#endif  // UNSTICK_BASE_RELEASE_H_
