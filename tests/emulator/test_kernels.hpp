#pragma once

// Small kernels that test the emulator itself. Each function runs one scenario and returns its output.

#include <vector>

namespace rankwise::testing {

/// The fault that `run_faulty_kernel` commits.
enum class KernelFault {
  none,
  global_overflow,
  global_canary_overwrite,
  shared_overflow,
  misaligned_copy,
  missing_block_barrier,
  missing_warp_barrier,
  missing_copy_wait,
  missing_grid_dependency_wait,
  unmatched_barrier,
  trap,
};

inline constexpr int kReversedCount = 256;

/// One kernel writes 0 to `kReversedCount` - 1, and a programmatic dependent returns them in reverse order.
std::vector<int> run_faulty_kernel(KernelFault fault);

inline constexpr int kGemmRows = 128;
inline constexpr int kGemmColumns = 256;
inline constexpr int kGemmDepth = 64;

/// Returns a * transpose(b) in bf16, from a cluster of two blocks that each multicast half of `b`.
std::vector<float> run_cluster_gemm(const std::vector<float>& a, const std::vector<float>& b, bool waits_for_wgmma);

/// Each rank has a host thread and a stream. Its kernel adds its rank to a counter after polling for the previous
/// rank's store. Returns each rank's sum.
std::vector<unsigned> run_polling_chain(int rank_count);

/// Sums `split_count` partial results through the split-K workspace, of which only the first `sender_count` are ever
/// stored. Split i has the value i + 1.
float run_split_k_reduction(int split_count, int sender_count);

}  // namespace rankwise::testing
