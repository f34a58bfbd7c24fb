#include "kernels/cpu/hardware_limits.hpp"

#include <algorithm>
#include <chrono>

#include "kernels/cpu/memory.hpp"
#include "kernels/cpu/quantized_weight.hpp"

namespace rankwise::cpu {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Index kMebibyte = 1 << 20;

/// Repeats `work` for `duration`, and returns `amount` divided by its minimum duration.
template <class Work>
double measure_peak_rate(Index amount, std::chrono::milliseconds duration, const Work& work) {
  std::chrono::duration<double> min_duration = std::chrono::hours(1);
  for (const auto deadline = Clock::now() + duration; Clock::now() < deadline;) {
    const auto start = Clock::now();
    work();
    min_duration = std::min<std::chrono::duration<double>>(min_duration, Clock::now() - start);
  }
  return static_cast<double>(amount) / min_duration.count();
}

double measure_read_bandwidth(const Simd& simd, ThreadPool& pool, int ranks_per_device) {
  const Index cache_mebibytes = get_last_level_cache_bytes() / kMebibyte;
  const Index chunk_count = std::max({std::max<Index>(256, 8 * cache_mebibytes) / ranks_per_device, 2 * cache_mebibytes,
                                      Index{32} * pool.get_thread_count()});
  const Buffer memory = map_huge_pages(chunk_count * kMebibyte);
  const auto get_chunk = [&](Index index) { return std::span(memory.get() + index * kMebibyte, kMebibyte); };
  pool.run(chunk_count, [&](Index index, int /*thread*/) { std::ranges::fill(get_chunk(index), std::byte{1}); });
  return measure_peak_rate(chunk_count * kMebibyte, std::chrono::milliseconds(400), [&] {
    pool.run(chunk_count, [&](Index index, int /*thread*/) { simd.compute_checksum(get_chunk(index)); });
  });
}

double measure_peak_flops(const Simd& simd, ThreadPool& pool, WeightEncoding encoding) {
  const Index task_count = Index{256} * pool.get_thread_count();
  return measure_peak_rate(task_count * simd.run_peak_loop(encoding), std::chrono::milliseconds(150), [&] {
    pool.run(task_count, [&](Index /*task*/, int /*thread*/) { simd.run_peak_loop(encoding); });
  });
}

}  // namespace

HardwareLimits measure_limits(const Simd& simd, ThreadPool& pool, int ranks_per_device, bool exact) {
  const auto measure_integer_flops = [&](WeightEncoding encoding) {
    return selects_integer_gemm(encoding, simd.dtype, exact) ? measure_peak_flops(simd, pool, encoding) : 0;
  };
  return {measure_read_bandwidth(simd, pool, ranks_per_device), measure_peak_flops(simd, pool, WeightEncoding::dense),
          measure_integer_flops(WeightEncoding::int8), measure_integer_flops(WeightEncoding::int4)};
}

}  // namespace rankwise::cpu
