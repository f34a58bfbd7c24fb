// Moves a quantized weight into its layout while it loads, and expands it to the matrix that the dense kernels read.

#include "kernels/cuda/gemm/gemm.hpp"
#include "kernels/cuda/gemm/quantized_row.cuh"

namespace rankwise::cuda {
namespace {

constexpr int kScatterThreads = 256;
constexpr int kLanesPerTileRow = kQuantizedTileColumns / kRowAlignment;
constexpr int kDequantizeThreads = kStripRows * kLanesPerTileRow;
constexpr int kDequantizeTilesPerBlock = 4;

/// A block for each record.
__global__ void __launch_bounds__(kScatterThreads) scatter_records_kernel(RowRecords records, QuantizedMatrix target) {
  const auto thread = static_cast<int>(threadIdx.x);
  const std::byte* const record = records.get_record(blockIdx.x);
  const auto [row, row_scale] = *reinterpret_cast<const RowRecords::Header*>(record);
  if (thread == 0 && target.row_scales != nullptr) target.row_scales[row] = row_scale;

  const auto* const chunks = reinterpret_cast<const uint4*>(record + sizeof(RowRecords::Header));
  const int chunks_per_tile = target.get_chunks_per_tile();
  for (int i = thread; i < records.chunk_count; i += kScatterThreads) {
    *reinterpret_cast<uint4*>(target.get_chunk(row, i / chunks_per_tile, i % chunks_per_tile)) = chunks[i];
  }

  const int index = QuantizedMatrix::get_index_in_slot(row);
  const auto scale_size = static_cast<int>(get_scale_size(target.scale_type));
  for (int i = thread; i < target.slot_count * scale_size; i += kScatterThreads) {
    target.get_slot(row / kStripRows, i / scale_size)[index * scale_size + i % scale_size] =
        record[records.scale_offset + i];
  }
  if (!target.has_zero_points) return;
  for (int i = thread; i < target.slot_count; i += kScatterThreads) {
    target.get_slot(row / kStripRows, i)[target.get_zero_point_offset() + index] =
        record[records.zero_point_offset + i];
  }
}

/// The grid is [strips, groups of tiles].
template <class T>
__global__ void __launch_bounds__(kDequantizeThreads)
    dequantize_kernel(const __grid_constant__ QuantizedMatrix source, Matrix target) {
  wait_for_grid_dependency();
  const auto row = static_cast<int>(blockIdx.x * kStripRows + threadIdx.x / kLanesPerTileRow);
  if (row >= source.row_count) return;
  const QuantizedRow elements(source, row);
#pragma unroll 1
  for (int i = 0; i < kDequantizeTilesPerBlock; ++i) {
    const auto column = static_cast<int>((blockIdx.y * kDequantizeTilesPerBlock + i) * kQuantizedTileColumns +
                                         threadIdx.x % kLanesPerTileRow * kRowAlignment);
    if (column >= source.column_count) return;
    store(target.get_row<T>(row) + column, elements.load_elements<kRowAlignment>(column));
  }
}

}  // namespace

void scatter_records(cudaStream_t stream, const RowRecords& records, const QuantizedMatrix& target) {
  launch_without_pdl(stream, scatter_records_kernel, {dim3(records.count), kScatterThreads}, records, target);
}

void dequantize(CudaStream& stream, const QuantizedMatrix& source, const Matrix& target) {
  const Grid grid{dim3(source.get_strip_count(), ceil_div(source.get_tiles_per_strip(), kDequantizeTilesPerBlock)),
                  kDequantizeThreads};
  dispatch_type(target.type, [&]<class T>(T) { launch(stream, dequantize_kernel<T>, grid, source, target); });
  stream.disable_next_pdl();  // GEMM kernels prefetch the weight before they wait for the preceding kernel.
}

}  // namespace rankwise::cuda
