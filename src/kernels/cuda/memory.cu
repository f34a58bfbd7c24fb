// Kernels that only move bytes.

#include "kernels/cuda/common/device.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kMemoryThreads = 512;

/// A kernel parameter, so that it needs no copy of its own.
using TargetRows = std::array<std::int32_t, 512>;

template <class Word>
__global__ void scatter_kernel(Matrix source, const __grid_constant__ TargetRows targets, Matrix target) {
  const Index word_count = source.column_count * get_element_size(source.type) / Index{sizeof(Word)};
#pragma unroll 4
  for (Index i = threadIdx.x; i < word_count; i += kMemoryThreads) {
    target.get_row<Word>(targets[blockIdx.x])[i] = source.get_row<Word>(blockIdx.x)[i];
  }
}

__device__ Index get_grid_index() { return Index{blockIdx.x} * kMemoryThreads + threadIdx.x; }
__device__ Index get_grid_stride() { return Index{gridDim.x} * kMemoryThreads; }

__global__ void copy_kernel(std::uint32_t* target, const std::uint32_t* source, Index words) {
  wait_for_grid_dependency();
  if (get_grid_index() < words) target[get_grid_index()] = source[get_grid_index()];
}

__global__ void empty_kernel() {}

template <class T>
__global__ void fill_kernel(T* values, Index count) {
  chain_grid_dependency();
  for (Index i = get_grid_index(); i < count; i += get_grid_stride()) {
    values[i] = static_cast<T>(static_cast<float>(generate_random_bits(0, i) >> 40) * 0x1p-23F - 1);
  }
}

__global__ void read_kernel(uint4* words, Index count) {
  chain_grid_dependency();
  unsigned checksum = 0;
#pragma unroll 8
  for (Index i = get_grid_index(); i < count; i += get_grid_stride()) {
    checksum ^= words[i].x ^ words[i].y ^ words[i].z ^ words[i].w;
  }
  if (checksum == 1) words->x = 0;  // Keeps the compiler from removing the loads.
}

Grid make_full_grid(const CudaStream& stream) { return {dim3(4 * stream.get_properties().sm_count), kMemoryThreads}; }

}  // namespace

void scatter_rows(cudaStream_t stream, const Matrix& source, std::span<const std::int32_t> targets,
                  const Matrix& target) {
  const Index element_bytes = get_element_size(source.type);
  const auto is_aligned = [&](Index bytes) {
    return (reinterpret_cast<std::intptr_t>(source.data) | source.column_count * element_bytes |
            source.stride * element_bytes) %
               bytes ==
           0;
  };
  const auto kernel = is_aligned(sizeof(uint4)) ? scatter_kernel<uint4> : scatter_kernel<std::uint16_t>;
  TargetRows batch{};
  for (Index first = 0; first < source.row_count; first += std::ssize(batch)) {
    const Range rows{first, std::min(source.row_count, first + std::ssize(batch))};
    std::copy_n(targets.begin() + first, rows.size(), batch.begin());
    launch_without_pdl(stream, kernel, {dim3(rows.size()), kMemoryThreads}, source.slice_rows(rows), batch, target);
  }
}

void copy_words(CudaStream& stream, void* target, const void* source, Index words) {
  launch(stream, copy_kernel, {dim3(ceil_div(words, kMemoryThreads)), kMemoryThreads},
         static_cast<std::uint32_t*>(target), static_cast<const std::uint32_t*>(source), words);
}

void launch_empty_kernel(CudaStream& stream) { launch_without_pdl(stream.get_handle(), empty_kernel, {dim3(1), 1}); }

void fill_random(CudaStream& stream, const Matrix& matrix) {
  dispatch_type(matrix.type, [&]<class T>(T) {
    launch(stream, fill_kernel<T>, make_full_grid(stream), matrix.get_row<T>(0), matrix.row_count * matrix.stride);
  });
}

void read_matrix(CudaStream& stream, const Matrix& matrix) {
  launch_without_pdl(stream.get_handle(), read_kernel, make_full_grid(stream), matrix.get_row<uint4>(0),
                     matrix.get_byte_count() / Index{sizeof(uint4)});
}

}  // namespace rankwise::cuda
