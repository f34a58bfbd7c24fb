// KV cache writes, other than those of a GEMM's epilogue.

#include "kernels/cuda/attention/cache_layout.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kPageThreads = 512;
constexpr int kCacheLatentsThreads = 256;

/// One block writes one row.
template <class T, class Stored>
__global__ void __launch_bounds__(kCacheLatentsThreads)
    cache_latents_kernel(const __grid_constant__ CacheLatentsOp op) {
  chain_grid_dependency();
  const SequenceRows& sequence = op.batch.get_sequence(blockIdx.x);
  if (sequence.length == 0) return;
  const int position = sequence.get_position(blockIdx.x);
  if (!op.cache.partition.owns_block(op.batch.pages[sequence.page_table_offset + position / kPageTokens], 0)) return;
  const int width = op.layout.get_page_width();
  for (int part = 0; part < op.layout.get_part_count(sequence); ++part) {
    const T* const source = op.values.get_row<T>(blockIdx.x) + part * width;
    Stored* const target =
        get_page_latents<Stored>(op.cache, op.batch, op.layout, sequence, position / kPageTokens, part) +
        position % kPageTokens * width;
    for (auto i = static_cast<int>(threadIdx.x); i < width; i += kCacheLatentsThreads) {
      if constexpr (kIsKvCode<Stored>) {
        target[i] = {encode_fp8(static_cast<float>(source[i]) * (1 / op.cache.format.key_scale))};
      } else {
        target[i] = source[i];
      }
    }
  }
}

/// The grid is [pages, regions].
__global__ void __launch_bounds__(kPageThreads) zero_pages_kernel(ZeroPagesOp op) {
  wait_for_grid_dependency();
  const std::span<std::byte> page = op.get_bytes(blockIdx.y, blockIdx.x);
  auto* const vectors = reinterpret_cast<uint4*>(page.data());
  for (std::size_t index = threadIdx.x; index < page.size() / sizeof(uint4); index += kPageThreads) {
    vectors[index] = {};
  }
}

/// The grid is [copies, regions].
__global__ void __launch_bounds__(kPageThreads) copy_pages_kernel(CopyPagesOp op) {
  wait_for_grid_dependency();
  const PageCopy copy = op.copies.data()[blockIdx.x];
  const std::span<std::byte> source = op.get_bytes(blockIdx.y, copy.source);
  auto* const target = reinterpret_cast<uint4*>(op.get_bytes(blockIdx.y, copy.target).data());
  for (std::size_t index = threadIdx.x; index < source.size() / sizeof(uint4); index += kPageThreads) {
    target[index] = reinterpret_cast<const uint4*>(source.data())[index];
  }
}

}  // namespace

void copy_pages(CudaStream& stream, const CopyPagesOp& op) {
  launch(stream, copy_pages_kernel, {dim3(op.copies.size(), op.regions.size()), kPageThreads}, op);
  stream.disable_next_pdl();  // As in `zero_pages`.
}

void cache_latents(CudaStream& stream, const CacheLatentsOp& op) {
  dispatch_cache_types(op.values.type, op.cache.format, [&]<class T, class Stored>(T, Stored) {
    launch(stream, cache_latents_kernel<T, Stored>, {dim3(op.values.row_count), kCacheLatentsThreads}, op);
  });
}

void zero_pages(CudaStream& stream, const ZeroPagesOp& op) {
  launch(stream, zero_pages_kernel, {dim3(op.pages.size(), op.regions.size()), kPageThreads}, op);
  stream.disable_next_pdl();  // Attention kernels prefetch pages before they wait for the preceding kernel.
}

}  // namespace rankwise::cuda
