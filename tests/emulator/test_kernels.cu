#include <ranges>
#include <thread>

#include "emulator/test_kernels.hpp"
#include "kernels/cuda/common/mma_layout.cuh"
#include "kernels/cuda/common/split_k_workspace.cuh"
#include "kernels/cuda/common/tensor_map.hpp"

namespace rankwise::testing {
namespace {

using namespace cuda;  // NOLINT(google-build-using-namespace): these kernels use most of it.

/// Mapped host memory.
template <class T>
class MappedArray {
 public:
  explicit MappedArray(std::size_t count) : count_(count) {
    check(cudaHostAlloc(reinterpret_cast<void**>(&data_), count * sizeof(T), cudaHostAllocMapped), "cudaHostAlloc");
  }
  explicit MappedArray(const std::vector<float>& values) : MappedArray(values.size()) {
    std::ranges::copy(values, data_);
  }
  MappedArray(const MappedArray&) = delete;
  ~MappedArray() { cudaFreeHost(data_); }

  T* data() const { return data_; }
  std::vector<T> read() const {
    check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
    return {data_, data_ + count_};
  }

 private:
  T* data_ = nullptr;
  std::size_t count_;
};

class TestStream {
 public:
  TestStream() { check(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking), "cudaStreamCreateWithFlags"); }
  TestStream(const TestStream&) = delete;
  ~TestStream() { cudaStreamDestroy(handle_); }

  /// Launches one cluster as a programmatic dependent.
  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), unsigned block_count, unsigned thread_count, std::size_t shared_bytes,
              std::type_identity_t<Parameters>... arguments) {
    cudaLaunchAttribute attributes[] = {
        {cudaLaunchAttributeProgrammaticStreamSerialization, {.programmaticStreamSerializationAllowed = 1}},
        {cudaLaunchAttributeClusterDimension, {.clusterDim = {block_count, 1, 1}}}};
    const cudaLaunchConfig_t config{block_count, thread_count, shared_bytes, handle_, attributes, 2};
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "cudaLaunchKernelEx");
  }

 private:
  cudaStream_t handle_ = nullptr;
};

__global__ void write_indices(int* values) {
  chain_grid_dependency();
  values[threadIdx.x] = static_cast<int>(threadIdx.x);
}

__global__ void reverse_values(const int* input, int* output, KernelFault fault) {
  using enum KernelFault;
  __shared__ int exchanged[kReversedCount];
  auto* const staged = reinterpret_cast<int*>(get_dynamic_shared_memory());
  const int thread = static_cast<int>(threadIdx.x);
  if (fault != missing_grid_dependency_wait) wait_for_grid_dependency();
  if (thread % 4 == 0) {
    copy_async(get_shared_address(staged + thread + (fault == shared_overflow ? 4 : 0)),
               input + thread + (fault == misaligned_copy ? 1 : 0));
  }
  if (fault != missing_copy_wait) wait_for_async_copies();
  if (fault != missing_warp_barrier) __syncwarp();
  exchanged[thread] = staged[thread];
  wait_for_async_copies();
  if (fault != missing_block_barrier) __syncthreads();
  output[thread] = exchanged[kReversedCount - 1 - thread];
  if (fault == global_overflow) output[thread + 1] = 0;
  if (fault == global_canary_overwrite) output[thread - 1] = 0;
  if (fault == unmatched_barrier && thread < kWarpSize) sync_named_barrier(1, 2 * kWarpSize);
  if (fault == trap) __trap();
}

constexpr int kGemmInputBytes = (kGemmRows / 2 + kGemmColumns) * kBoxRowBytes;

__global__ void multiply_in_cluster(CUtensorMap a_map, CUtensorMap b_map, float* output, bool waits_for_wgmma) {
  const SharedAddress a = get_shared_address(get_dynamic_shared_memory());
  const SharedAddress b = a + kGemmRows / 2 * kBoxRowBytes;
  const SharedAddress filled = a + kGemmInputBytes;
  const SharedAddress peer_ready = filled + 8;
  const int rank = static_cast<int>(blockIdx.x);
  if (threadIdx.x == 0) {
    initialize_mbarrier(filled, 1);
    initialize_mbarrier(peer_ready, 1);
  }
  sync_cluster();
  if (get_warp_index() == 0 && elect_one()) {
    arrive_mbarrier_expecting(filled, kGemmInputBytes);
    arrive_cluster_mbarrier(peer_ready, 1 - rank);
    wait_for_mbarrier(peer_ready, 0);
    copy_box(a, a_map, rank * kGemmRows / 2, 0, filled, make_evict_first_policy());
    multicast_box(b + rank * kGemmColumns / 2 * kBoxRowBytes, b_map, rank * kGemmColumns / 2, 0, filled, 0b11);
  }
  wait_for_mbarrier(filled, 0);
  float sums[kGemmColumns / 2] = {};
  fence_wgmma();
  for (int k = 0; k < kGemmDepth / 16; ++k) {
    start_wgmma<bf16>(sums, make_swizzled_descriptor(a) + 2 * k, make_swizzled_descriptor(b) + 2 * k, k > 0);
  }
  commit_wgmma();
  if (waits_for_wgmma) wait_for_wgmma<0>();
  const int first_row = rank * kGemmRows / 2 + get_warp_index() * 16;
  for (int i = 0; i < kGemmColumns / 2; ++i) {
    output[(first_row + get_accumulator_row(i)) * kGemmColumns + get_accumulator_column(i)] = sums[i];
  }
  wait_for_wgmma<0>();
  sync_cluster();
}

/// A slot is poison until it is written.
__global__ void add_to_previous_rank(std::uint64_t* slots, int rank) {
  std::uint64_t sum = rank == 0 ? 0 : ~std::uint64_t{0};
  while (sum == ~std::uint64_t{0}) load_relaxed_if<Scope::system>(true, slots + rank - 1, sum);
  store_relaxed<Scope::system>(slots + rank, sum + rank);
}

/// Each block stores one partial result, and block 0 sums them. Poison in `workspace` equals `kSentinel`.
__global__ void reduce_splits(uint4* workspace, int split_count, float* sum) {
  store_partial(workspace + blockIdx.x, float4{static_cast<float>(blockIdx.x + 1), 0, 0, 0});
  if (blockIdx.x > 0) return;
  float4 parts[kSplitsPerLane];
  load_partials(workspace, 1, split_count, float4{}, parts);
  *sum = 0;
  for (const float4& part : parts) *sum += part.x;
}

}  // namespace

std::vector<int> run_faulty_kernel(KernelFault fault) {
  const MappedArray<int> input(kReversedCount);
  const MappedArray<int> output(kReversedCount);
  TestStream stream;
  stream.launch(write_indices, 1, kReversedCount, 0, input.data());
  stream.launch(reverse_values, 1, kReversedCount, kReversedCount * sizeof(int), input.data(), output.data(), fault);
  return output.read();
}

std::vector<float> run_cluster_gemm(const std::vector<float>& a, const std::vector<float>& b, bool waits_for_wgmma) {
  const MappedArray<bf16> device_a(a);
  const MappedArray<bf16> device_b(b);
  const MappedArray<float> output(kGemmRows * kGemmColumns);
  const auto make_map = [](bf16* data, Index row_count) {
    return make_tensor_map({data, DType::bf16, row_count, kGemmDepth, kGemmDepth}, row_count / 2);
  };
  TestStream stream;
  stream.launch(multiply_in_cluster, 2, 4 * kWarpSize, kGemmInputBytes + 16, make_map(device_a.data(), kGemmRows),
                make_map(device_b.data(), kGemmColumns), output.data(), waits_for_wgmma);
  return output.read();
}

std::vector<unsigned> run_polling_chain(int rank_count) {
  const MappedArray<std::uint64_t> slots(rank_count);
  std::vector<std::jthread> threads;
  for (int rank = rank_count - 1; rank >= 0; --rank) {
    threads.emplace_back([&, rank] { TestStream().launch(add_to_previous_rank, 1, 1, 0, slots.data(), rank); });
  }
  threads.clear();
  return slots.read() | std::ranges::to<std::vector<unsigned>>();
}

float run_split_k_reduction(int split_count, int sender_count) {
  const MappedArray<uint4> workspace(split_count);
  const MappedArray<float> sum(1);
  TestStream stream;
  stream.launch(reduce_splits, sender_count, 1, 0, workspace.data(), split_count, sum.data());
  return sum.read().front();
}

}  // namespace rankwise::testing
