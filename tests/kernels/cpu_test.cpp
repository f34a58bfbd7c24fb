// The CPU backend's guarantees beyond the `Backend` contract.

#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>

#include "kernels/cpu/memory.hpp"
#include "kernels/cpu/thread_pool.hpp"
#include "kernels/fixtures.hpp"
#include "support/backends.hpp"

namespace rankwise::testing {
namespace {

/// Projects and attends one sequence, in steps of `step_rows`.
HostMatrix attend_in_steps(Backend& backend, int step_rows, int window) {
  constexpr int kTokens = 700;
  constexpr Index kWidth = 300;
  const Heads heads{5, 2, 4, 1, 48, 80};
  Random random(14);
  const auto weight = make_weight(
      backend, HostMatrix::make_random(random, heads.get_value_columns().end, kWidth, backend.get_dtype(), 0.06));
  const GuardedMatrix input(backend, HostMatrix::make_random(random, kTokens, kWidth, DType::f32));
  const GuardedMatrix cos_sin(backend, HostMatrix::make_random(random, kTokens, 24, DType::f32));
  const std::vector<std::int32_t> pages = make_permutation(random, ceil_div(kTokens, kPageTokens));
  std::vector<std::int32_t> slots(kTokens);
  for (int i = 0; i < kTokens; ++i) slots[i] = pages[i / kPageTokens] * kPageTokens + i % kPageTokens;
  const GuardedCache cache(backend, heads, std::ssize(pages));
  const GuardedMatrix queries(backend, kTokens, heads.get_query_columns().size());
  const GuardedMatrix output(backend, kTokens, heads.get_output_width());
  for (int first = 0; first < kTokens; first += step_rows) {
    const int end = std::min(kTokens, first + step_rows);
    const auto step = [&](const GuardedMatrix& matrix) { return matrix.get_view().slice_rows({first, end}); };
    const SequenceRows sequence{0, end - first, end, 0};
    backend.run(LinearOp{{},
                         step(input),
                         weight.get(),
                         nullptr,
                         RopeCacheEpilogue{step(cos_sin), &slots[first], cache.get_view(), step(queries)}});
    backend.run(PagedAttentionOp{
        step(queries), cache.get_view(), {&sequence, pages.data(), 1, 0}, 0.2F, {window}, step(output)});
  }
  return output.read();
}

}  // namespace

TEST_CASE("results are bit-identical for every thread count and division into steps", "[cpu]") {
  for (const DType dtype : kDTypes) {
    for (const InstructionSet limit : {InstructionSet::best, InstructionSet::avx2}) {
      for (const int window : {0, 300}) {
        const HostMatrix expected = attend_in_steps(*make_cpu_backend(dtype, 1, {limit}), 700, window);
        for (const auto& [thread_count, step_rows] : {std::pair{1, 1}, {2, 1}, {3, 37}, {5, 512}}) {
          CAPTURE(get_dtype_name(dtype), limit, window, thread_count, step_rows);
          CHECK(attend_in_steps(*make_cpu_backend(dtype, thread_count, {limit}), step_rows, window) == expected);
        }
      }
    }
  }
}

TEST_CASE("the thread pool runs each task once, and never shares a thread index", "[cpu]") {
  Random random(15);
  for (const int thread_count : {1, 2, 7}) {
    cpu::ThreadPool pool(thread_count);
    std::vector<std::atomic<int>> active_counts(thread_count);
    std::atomic<int> error_count = 0;
    for (int round = 0; round < 2000; ++round) {
      std::vector<int> run_counts(sample_uniform_index(random, 40));
      pool.run(std::ssize(run_counts), [&](Index task, int thread) {
        error_count += active_counts[thread]++;
        ++run_counts[task];
        --active_counts[thread];
      });
      error_count += static_cast<int>(std::ssize(run_counts) - std::ranges::count(run_counts, 1));
    }
    CHECK(error_count == 0);
  }
}

TEST_CASE("memory is committed only when touched", "[cpu]") {
  const auto get_resident_bytes = [] {
    Index mapped = 0, resident = 0;
    std::ifstream("/proc/self/statm") >> mapped >> resident;
    return resident * sysconf(_SC_PAGESIZE);
  };
  const auto backend = make_cpu_backend(DType::bf16, 1);
  const Index before = get_resident_bytes();
  const Buffer pool = backend->allocate(Index{1} << 30);
  const auto weight = backend->make_weight(8192, 8192);
  REQUIRE(before > 0);
  CHECK(get_resident_bytes() - before < 1 << 20);
}

TEST_CASE("free memory is bounded by every enclosing control group", "[cpu]") {
  const std::filesystem::path root =
      std::filesystem::temp_directory_path() / fmt::format("rankwise-cgroup-{}", getpid());
  const auto write = [&](const std::string& path, std::string_view text) {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  };
  write("proc/meminfo", "MemTotal: 900 kB\nMemAvailable:   100 kB\n");
  CHECK(cpu::get_available_memory(root) == 102400);

  write("proc/self/cgroup", "4:memory:/old\n0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  write("sys/fs/cgroup/job/memory.max", "50000\n");
  write("sys/fs/cgroup/job/memory.current", "30000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 25000\ninactive_file 4000\nactive_file 1000\n");
  CHECK(cpu::get_available_memory(root) == 25000);

  write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "9000\n");
  write("sys/fs/cgroup/memory/old/memory.usage_in_bytes", "2000\n");
  CHECK(cpu::get_available_memory(root) == 7000);
  std::filesystem::remove_all(root);
}

}  // namespace rankwise::testing
