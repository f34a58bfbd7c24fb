#include "kernels/cuda/gemm/weights.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <ranges>
#include <utility>

#include "core/error.hpp"
#include "kernels/cuda/common/launches.hpp"
#include "kernels/cuda/gemm/gemm.hpp"

namespace rankwise::cuda {
namespace {

/// Returns the width of a scale slot that lies within a tile and a group, or 0 if the pipelined kernels take none.
int select_slot_columns(const WeightFormat& format) {
  // NVFP4's kernels always read a scale for each 16 columns, and the others at most one for each 32.
  if (format.has_row_scales()) return format.has_aligned_groups(16) ? 16 : 0;
  for (const int columns : {kQuantizedTileColumns, 64, 32}) {
    if (format.has_aligned_groups(columns)) return columns;
  }
  return 0;
}

/// The columns of a weight in activation order, sorted by group.
struct SortedColumns {
  explicit SortedColumns(const WeightFormat& unsorted) : order(unsorted.column_groups.size()), format(unsorted) {
    std::ranges::iota(order, 0);
    const auto get_group = [&](std::int32_t column) { return unsorted.column_groups[column]; };
    std::ranges::stable_sort(order, {}, get_group);
    format.column_groups.clear();
    format.group_starts.clear();
    for (const Index group : std::views::iota(Index{0}, unsorted.get_group_count())) {
      format.group_starts.push_back(std::ranges::lower_bound(order, group, {}, get_group) - order.begin());
    }
  }

  std::vector<std::int32_t> order;
  WeightFormat format;  ///< It may have empty groups.
};

/// Packs whole chunks of one row, from one code per byte.
template <int kBits>
void pack_chunks(std::span<const std::byte> codes, std::uint16_t* __restrict words) {
  constexpr Index kFieldCount = 16 / kBits;
  for (Index first = 0; first < std::ssize(codes); first += kFieldCount * kChunkWords, words += kChunkWords) {
    for (Index word = 0; word < kChunkWords; ++word) {
      std::uint16_t fields = 0;
      for (Index field = 0; field < kFieldCount; ++field) {
        fields |= std::to_integer<std::uint16_t>(codes[first + field * kChunkWords + word]) << field * kBits;
      }
      words[word] = fields;
    }
  }
}

/// Converts rows to `RowRecords`.
class RecordWriter {
 public:
  RecordWriter(const QuantizedMatrix& matrix, const QuantizedRows& source, Index row_count,
               std::span<const std::int32_t> slot_groups, std::span<const std::int32_t> column_order)
      : matrix_(matrix),
        layout_(matrix),
        source_(source),
        group_count_(std::ssize(source.scales) / row_count),
        slot_groups_(slot_groups),
        column_order_(column_order),
        padded_codes_(round_up(matrix.column_count, kQuantizedTileColumns)),
        slot_scales_(slot_groups.size()) {}

  void write_record(Index row, std::int32_t target_row, std::byte* record) {
    const std::span scales = source_.scales.subspan(row * group_count_, group_count_);
    const RowRecords::Header header{target_row, source_.row_scales.empty() ? scales[0] : source_.row_scales[row]};
    std::memcpy(record, &header, sizeof(header));

    const std::span codes = source_.codes.subspan(row * matrix_.column_count, matrix_.column_count);
    if (column_order_.empty()) {
      std::ranges::copy(codes, padded_codes_.begin());
    } else {
      std::ranges::transform(column_order_, padded_codes_.begin(), [&](Index column) { return codes[column]; });
    }
    const auto pack = get_code_bits(matrix_.encoding) == 4 ? pack_chunks<4> : pack_chunks<8>;
    pack(padded_codes_, reinterpret_cast<std::uint16_t*>(record + sizeof(header)));

    std::ranges::transform(slot_groups_, slot_scales_.begin(), [&](Index group) { return scales[group]; });
    encode_scales(slot_scales_, matrix_.scale_type, record + layout_.scale_offset);
    if (!matrix_.has_zero_points) return;
    std::ranges::transform(slot_groups_, record + layout_.zero_point_offset,
                           [&](Index group) { return std::byte{source_.zero_points[row * group_count_ + group]}; });
  }

 private:
  const QuantizedMatrix& matrix_;
  RowRecords layout_;
  const QuantizedRows& source_;
  Index group_count_;
  std::span<const std::int32_t> slot_groups_;
  std::span<const std::int32_t> column_order_;
  std::vector<std::byte> padded_codes_;
  std::vector<float> slot_scales_;
};

}  // namespace

DeviceWeight::DeviceWeight(Index row_count, Index column_count, const WeightFormat& format, DType dtype, int gpu,
                           WeightMemory& memory)
    : Weight(row_count, column_count, format),
      gpu_(gpu),
      memory_(memory),
      matrix_{nullptr, dtype, row_count, column_count, round_up(column_count, kRowAlignment)} {
  if (format.is_quantized()) {
    allocate_quantized_matrix();
  } else {
    storage_ = memory.allocate(matrix_.get_byte_count());
    matrix_.data = storage_.get();
  }
}

std::vector<std::int32_t> DeviceWeight::plan_quantized_layout() {
  WeightFormat format = get_format();
  if (!format.has_contiguous_groups()) {
    // Sorting aligns the groups if the shard has all their columns.
    if (SortedColumns sorted(format); select_slot_columns(sorted.format) > 0) {
      format = std::move(sorted.format);
      column_order_ = std::move(sorted.order);
    }
  }
  QuantizedMatrix& matrix = quantized_;
  matrix = {.row_count = static_cast<int>(get_row_count()),
            .column_count = static_cast<int>(get_column_count()),
            .encoding = format.encoding,
            .scale_type = format.scale_type,
            .has_zero_points = format.has_zero_points};
  const bool has_slots = get_code_bits(format.encoding) == 4 || format.get_group_count() > 1;
  const int slot_columns = select_slot_columns(format);
  const int padded_column_count = round_up(matrix.column_count, kQuantizedTileColumns);
  std::vector<std::int32_t> column_slots;
  if (slot_columns == 0) {
    column_slots = format.list_column_groups(matrix.column_count);
    column_slots.resize(padded_column_count);
    slot_groups_.resize(format.get_group_count());
    std::ranges::iota(slot_groups_, 0);
  } else if (has_slots) {
    for (int column = 0; column < padded_column_count; column += slot_columns) {
      const auto next_group = std::ranges::upper_bound(format.group_starts, column);
      slot_groups_.push_back(static_cast<std::int32_t>(next_group - format.group_starts.begin() - 1));
    }
    matrix.slot_columns_log2 = std::countr_zero(static_cast<unsigned>(slot_columns));
  }
  matrix.slot_count = static_cast<int>(slot_groups_.size());
  if (has_slots) {
    matrix.slot_bytes = kStripRows * static_cast<int>(get_scale_size(format.scale_type) + format.has_zero_points);
  }
  matrix.tile_bytes = matrix.get_slot_offset(slot_columns == 0 ? 0 : kQuantizedTileColumns);
  matrix.strip_bytes =
      matrix.get_tiles_per_strip() * matrix.get_tile_code_bytes() + matrix.slot_count * matrix.slot_bytes;
  return column_slots;
}

void DeviceWeight::allocate_quantized_matrix() {
  const std::vector<std::int32_t> column_slots = plan_quantized_layout();
  std::vector<std::int32_t> stored_columns(round_up(std::ssize(column_order_), kRowAlignment));
  for (const auto [stored, column] : std::views::enumerate(column_order_)) {
    stored_columns[column] = static_cast<std::int32_t>(stored);
  }
  QuantizedMatrix& matrix = quantized_;
  const bool has_row_scales = get_format().has_row_scales() || matrix.slot_bytes == 0;
  const Index data_bytes = Index{matrix.get_strip_count()} * matrix.strip_bytes;
  const Index row_scale_bytes = has_row_scales ? round_up(get_row_count(), kStripRows) * Index{sizeof(float)} : 0;
  const Index table_size = std::ssize(column_slots) + std::ssize(column_order_) + std::ssize(stored_columns);
  storage_ = memory_.allocate(data_bytes + row_scale_bytes + table_size * Index{sizeof(std::int32_t)});
  matrix.data = storage_.get();
  if (has_row_scales) matrix.row_scales = reinterpret_cast<float*>(matrix.data + data_bytes);

  auto* next_table = reinterpret_cast<std::int32_t*>(matrix.data + data_bytes + row_scale_bytes);
  const auto upload_table = [&](std::span<const std::int32_t> table) -> const std::int32_t* {
    if (table.empty()) return nullptr;
    check(cudaMemcpyAsync(next_table, table.data(), table.size_bytes(), cudaMemcpyDefault, cudaStreamPerThread),
          "cudaMemcpyAsync");
    check(cudaStreamSynchronize(cudaStreamPerThread), "cudaStreamSynchronize");
    return std::exchange(next_table, next_table + table.size());
  };
  matrix.column_slots = upload_table(column_slots);
  matrix.column_order = upload_table(column_order_);
  matrix.stored_columns = upload_table(stored_columns);
}

std::byte* DeviceWeight::get_dequantization_buffer() const {
  if (!dequantized_) dequantized_ = memory_.acquire_dequantization_buffer(matrix_.get_byte_count());
  return dequantized_.get();
}

Matrix DeviceWeight::materialize(CudaStream& stream, const Weight& weight) {
  const auto& self = static_cast<const DeviceWeight&>(weight);
  Matrix matrix = self.matrix_;
  if (!weight.get_format().is_quantized()) return matrix;
  matrix.data = self.get_dequantization_buffer();
  if (!matrix.empty()) dequantize(stream, self.quantized_, matrix);
  return matrix;
}

void DeviceWeight::store_rows(const Matrix& source, std::span<const std::int32_t> targets) {
  check(cudaSetDevice(gpu_), "cudaSetDevice");
  // The kernel reads pinned memory in place. Only pageable memory is copied to the device first.
  Matrix rows = source;
  Buffer device_copy;
  if (!is_device_accessible(source.data)) {
    const Index bytes = ((source.row_count - 1) * source.stride + source.column_count) * get_element_size(source.type);
    device_copy = allocate_device(bytes);
    rows.data = device_copy.get();
    check(cudaMemcpyAsync(rows.data, source.data, bytes, cudaMemcpyDefault, cudaStreamPerThread), "cudaMemcpyAsync");
  }
  scatter_rows(cudaStreamPerThread, rows, targets, matrix_);
  check(cudaStreamSynchronize(cudaStreamPerThread), "cudaStreamSynchronize");
}

void DeviceWeight::store_quantized_rows(const QuantizedRows& source, std::span<const std::int32_t> targets) {
  check(cudaSetDevice(gpu_), "cudaSetDevice");
  RowRecords records(quantized_);
  const Index batch_size = WeightMemory::kStagingBytes / records.record_bytes;
  require(batch_size > 0, "a quantized weight with column_count={} is too wide for the CUDA backend",
          get_column_count());
  const Buffer staging = memory_.acquire_staging_buffer();
  records.data = staging.get();
  RecordWriter writer(quantized_, source, std::ssize(targets), slot_groups_, column_order_);
  for (Index first = 0; first < std::ssize(targets); first += batch_size) {
    records.count = std::min(batch_size, std::ssize(targets) - first);
    for (Index i = 0; i < records.count; ++i) writer.write_record(first + i, targets[first + i], records.get_record(i));
    scatter_records(cudaStreamPerThread, records, quantized_);
    check(cudaStreamSynchronize(cudaStreamPerThread), "cudaStreamSynchronize");
  }
}

}  // namespace rankwise::cuda
