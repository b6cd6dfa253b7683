#include "base/library.h"

#include <dlfcn.h>

#include "base/text.h"

namespace unstick {

Library::Library(std::string path)
    : path_(std::move(path)),
      handle_(dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) status_ = Refused("{}", Printable(dlerror()));
}

void* Library::Find(const char* symbol) {
  void* found = handle_ != nullptr ? dlsym(handle_, symbol) : nullptr;
  if (found == nullptr) {
    status_.Update(Refused("{} has no {}: it is too old, or another library",
                           Printable(path_), symbol));
  }
  return found;
}

}  // namespace unstick
