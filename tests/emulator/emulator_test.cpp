// The emulator computes correct kernels correctly, and exposes each kind of fault.

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <csignal>
#include <functional>
#include <numeric>
#include <ranges>
#include <string>

#include "emulator/test_kernels.hpp"
#include "emulator/warp.hpp"

namespace rankwise::testing {
namespace {

using enum KernelFault;

/// Returns the standard error of a child process that calls `run`, which must abort.
std::string capture_fault_report(const std::function<void()>& run) {
  int pipe_ends[2];
  REQUIRE(pipe(pipe_ends) == 0);
  const pid_t child = fork();
  if (child == 0) {
    const rlimit no_core_dump{};
    setrlimit(RLIMIT_CORE, &no_core_dump);
    std::signal(SIGABRT, SIG_DFL);
    dup2(pipe_ends[1], STDERR_FILENO);
    run();
    _exit(0);
  }
  close(pipe_ends[1]);
  std::string report;
  for (char character = 0; read(pipe_ends[0], &character, 1) == 1;) report += character;
  close(pipe_ends[0]);
  int status = 0;
  waitpid(child, &status, 0);
  CHECK((WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT));
  return report;
}

std::string capture_fault_report(KernelFault fault) {
  return capture_fault_report([&] { run_faulty_kernel(fault); });
}

/// Returns how many of 32 schedules give a wrong result.
int count_wrong_results(KernelFault fault) {
  std::vector<int> expected(kReversedCount);
  std::ranges::iota(std::views::reverse(expected), 0);
  int count = 0;
  for (int i = 0; i < 32; ++i) count += run_faulty_kernel(fault) == expected ? 0 : 1;
  return count;
}

}  // namespace

TEST_CASE("a correct kernel gives the same result in every schedule") { CHECK(count_wrong_results(none) == 0); }

TEST_CASE("missing synchronization gives a wrong result") {
  CHECK(count_wrong_results(missing_block_barrier) == 32);
  CHECK(count_wrong_results(missing_copy_wait) == 32);
  CHECK(count_wrong_results(missing_warp_barrier) >= 16);
  CHECK(count_wrong_results(missing_grid_dependency_wait) >= 8);
}

TEST_CASE("invalid accesses, deadlocks and traps are reported") {
  using Catch::Matchers::ContainsSubstring;
  CHECK_THAT(capture_fault_report(global_overflow),
             ContainsSubstring("out-of-bounds access at") && ContainsSubstring("thread 255"));
  CHECK_THAT(capture_fault_report(global_canary_overwrite),
             ContainsSubstring("write before an allocation of 1024 bytes"));
  CHECK_THAT(capture_fault_report(shared_overflow), ContainsSubstring("at offset 1024 of 1024 bytes of shared memory"));
  CHECK_THAT(capture_fault_report(misaligned_copy), ContainsSubstring("misaligned access"));
  CHECK_THAT(capture_fault_report(unmatched_barrier),
             ContainsSubstring("deadlock") && ContainsSubstring("warp 0, lanes 0xffffffff: barrier 1"));
  CHECK_THAT(capture_fault_report(trap), ContainsSubstring("__trap"));
}

TEST_CASE("a cluster's multicast and WGMMA give the exact product, but only after the wait") {
  std::vector<float> a(kGemmRows * kGemmDepth);
  std::vector<float> b(kGemmColumns * kGemmDepth);
  for (int i = 0; float& value : a) value = static_cast<float>(i++ * 7 % 131 - 65);
  for (int i = 0; float& value : b) value = static_cast<float>(i++ * 11 % 257 - 128);
  std::vector<float> expected;
  for (int row = 0; row < kGemmRows; ++row) {
    for (int column = 0; column < kGemmColumns; ++column) {
      const float* const left = &a[row * kGemmDepth];
      expected.push_back(static_cast<float>(std::inner_product(left, left + kGemmDepth, &b[column * kGemmDepth], 0.0)));
    }
  }
  CHECK((run_cluster_gemm(a, b, true) == expected));
  CHECK((run_cluster_gemm(a, b, false) == std::vector<float>(expected.size())));
}

TEST_CASE("kernels on different streams can poll each other's stores") {
  CHECK(run_polling_chain(8) == std::vector<unsigned>{0, 1, 3, 6, 10, 15, 21, 28});
}

TEST_CASE("a split-K poll whose sender never runs traps instead of hanging") {
  CHECK(run_split_k_reduction(3, 3) == 6);
  const std::string report = capture_fault_report([] {
    emulator::polls_per_yield = 1 << 20;
    run_split_k_reduction(2, 1);
  });
  CHECK_THAT(report, Catch::Matchers::ContainsSubstring("__trap was called"));
}

}  // namespace rankwise::testing
