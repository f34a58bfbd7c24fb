#include "core/shared_library.hpp"

#include <dlfcn.h>

#include <utility>

#include "core/error.hpp"

namespace rankwise {

SharedLibrary::SharedLibrary(std::string name) : name_(std::move(name)), handle_(dlopen(name_.c_str(), RTLD_LAZY)) {
  if (handle_ == nullptr) fail("{}; install {} or add its directory to LD_LIBRARY_PATH", dlerror(), name_);
}

void* SharedLibrary::find_symbol(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  require(address != nullptr, "{} has no function {}; install a newer version", name_, symbol);
  return address;
}

}  // namespace rankwise
