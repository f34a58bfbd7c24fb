// Runs the real NCCL, which opens its bootstrap socket and writes its log without a GPU.

#include "parallel/nccl_library.hpp"

#include <arpa/inet.h>
#include <nccl.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/process.hpp"

namespace rankwise::testing {
namespace {

TEST_CASE("NCCL listens for the ranks of one host", "[.][nccl-bootstrap]") {
  const SharedLibrary library = load_nccl(true);
  RANKWISE_IMPORT(library, ncclGetUniqueId);  // NOLINT(readability-identifier-naming)
  ncclUniqueId id{};
  REQUIRE(ncclGetUniqueId(&id) == ncclSuccess);

  int socket_count = 0;
  for (int descriptor = 0; descriptor < 1024; ++descriptor) {
    sockaddr_in address{};
    socklen_t size = sizeof address;
    if (getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &size) != 0) continue;
    if (address.sin_family != AF_INET && address.sin_family != AF_INET6) continue;
    CHECK(ntohl(address.sin_addr.s_addr) == INADDR_LOOPBACK);
    ++socket_count;
  }
  CHECK(socket_count > 0);
}

TEST_CASE("on one host NCCL uses loopback, and it logs to standard error") {
  const CommandResult result = run_process(CommandLine{"env", "NCCL_DEBUG=INFO", "NCCL_SOCKET_IFNAME=^lo"} +
                                           make_self_command("[nccl-bootstrap]"));
  CAPTURE(result.output, result.errors);
  CHECK(result.status == 0);
  CHECK_THAT(result.errors, Catch::Matchers::ContainsSubstring("NCCL INFO"));
  CHECK_THAT(result.output, !Catch::Matchers::ContainsSubstring("NCCL INFO"));
}

}  // namespace
}  // namespace rankwise::testing
