#pragma once

#include <string>

namespace rankwise {

/// A library that is loaded with dlopen and never unloaded. Linking cuBLAS and NCCL would add their load time and 200
/// MB of memory to every run, including CPU runs.
class SharedLibrary {
 public:
  explicit SharedLibrary(std::string name);

  template <class Function>
  Function* get_function(const char* symbol) const {
    return reinterpret_cast<Function*>(find_symbol(symbol));
  }

 private:
  void* find_symbol(const char* symbol) const;

  std::string name_;
  void* handle_;
};

}  // namespace rankwise

/// Declares a member with the name and type of the C function `name`, bound to that function in `library`.
#define RANKWISE_IMPORT(library, name) decltype(&::name) name = (library).get_function<decltype(::name)>(#name)
