// Fills a table of function pointers from a shared library, at run time.
#ifndef UNSTICK_BASE_LIBRARY_H_
#define UNSTICK_BASE_LIBRARY_H_

#include <string>
#include <utility>

#include "base/status.h"

namespace unstick {

// The library stays loaded until the process ends.
class Library {
 public:
  explicit Library(std::string path);

  template <typename Function>
  void Bind(const char* symbol, Function*& pointer) {
    pointer = reinterpret_cast<Function*>(Find(symbol));
  }

  // Whether the library loaded, and had every symbol so far.
  const absl::Status& status() const { return status_; }

 private:
  void* Find(const char* symbol);

  std::string path_;
  void* handle_;
  absl::Status status_;
};

}  // namespace unstick

#endif  // UNSTICK_BASE_LIBRARY_H_
