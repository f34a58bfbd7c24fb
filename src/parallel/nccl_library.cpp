#include "parallel/nccl_library.hpp"

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <utility>

namespace rankwise {

SharedLibrary load_nccl(bool is_single_host) {
  if (is_single_host) {
    setenv("NCCL_SOCKET_IFNAME", "=lo", 1);  // "=" selects the exact name, and not a prefix.
    unsetenv("NCCL_COMM_ID");
    setenv("NCCL_RAS_ENABLE", "0", 0);
  }
  // NCCL's log stream is the value that `stdout` has when the library loads. NCCL_DEBUG_FILE=/dev/stderr is no
  // substitute: it truncates a redirected standard error, and NCCL_DEBUG=VERSION ignores it.
  const auto restore_stdout = [](std::FILE* original) { stdout = original; };
  const std::unique_ptr<std::FILE, decltype(restore_stdout)> redirection(std::exchange(stdout, stderr));
  return SharedLibrary("libnccl.so.2");
}

}  // namespace rankwise
