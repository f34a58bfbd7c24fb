#include "kernels/cpu/linear.hpp"

#include <algorithm>
#include <array>
#include <type_traits>

#include "core/error.hpp"
#include "kernels/cpu/heads.hpp"
#include "kernels/cpu/page_reader.hpp"
#include "kernels/cpu/quantized_weight.hpp"

namespace rankwise::cpu {
namespace {

/// The size of the part of a panel that stays in the L1 cache while a band of input rows is multiplied by it.
constexpr Index kBlockBytes = 32 << 10;
/// A tile of several rows reads a block's strips one after another. Short blocks keep all of their streams in flight.
constexpr Index kSmallBatchBlockBytes = 4 << 10;
constexpr Index kMinBandRows = 8 * kTileRows;
constexpr Index kTasksPerThread = 8;
/// The row count whose f32 block sums and fixed-point sums fit in the L1 cache together.
constexpr Index kFixedPointTileRows = 3 * kTileRows;
static_assert(FixedPointSums::kGroupSize == kPanelRows, "a task writes one group of fixed-point sums");

/// Returns true if each K block of `weight` is dequantized to f32, with its scales, before it is multiplied.
bool is_dequantized_by_block(const Weight& weight) {
  return weight.get_format().is_quantized() && get_code_bits(weight.get_format().encoding) == 4;
}

/// Calls `visit(head, element range in the head, offset in columns)` for each head of `part` that overlaps `columns`.
template <class Visit>
void for_each_head(Range columns, Range part, Index head_size, const Visit& visit) {
  const Range overlap = columns.intersect(part).shift_by(-part.begin);
  if (overlap.empty()) return;
  for (Index head = overlap.begin / head_size; head * head_size < overlap.end; ++head) {
    const Range elements = overlap.shift_by(-head * head_size).intersect({0, head_size});
    visit(head, elements, part.begin + head * head_size + elements.begin - columns.begin);
  }
}

}  // namespace

void Linear::run(const LinearOp& op) {
  const Matrix input = prepare_input(op);
  const Panels& weight = PackedWeight::downcast(*op.weight).get_panels();
  const Index panel_count = weight.get_panel_count();
  const Index thread_count = pool_.get_thread_count();
  const Index band_count =
      std::max(ceil_div(op.input.row_count, kMaxBandRows),
               std::min(op.input.row_count / kMinBandRows, ceil_div(kTasksPerThread * thread_count, panel_count)));
  const Panels& next = PackedWeight::downcast(*op.weight).get_successor();
  for (int thread = 0; thread < thread_count; ++thread) {
    pool_.set_prefetch_address(
        thread, band_count > 1
                    ? nullptr
                    : next.get_address(partition_evenly(next.get_panel_count(), thread, thread_count).begin, 0));
  }
  // Tasks are ordered by band, so that a row tends to stay on one thread across operations.
  pool_.run(band_count * panel_count, [&](Index task, int thread) {
    run_task(op, input, partition_evenly(op.input.row_count, task / panel_count, band_count), task % panel_count,
             thread);
  });
}

void Linear::run_task(const LinearOp& op, const Matrix& input, Range rows, Index panel, int thread) const {
  OutputTile tile{rows, PackedWeight::downcast(*op.weight).get_panels().get_panel_rows(panel)};
  tile.y = {tiles_.get_row(thread * kMaxBandRows), DType::f32, rows.size(), tile.columns.size(), tiles_.stride};
  tile.group_sums = tiles_.get_row<float>((pool_.get_thread_count() + thread) * kMaxBandRows);
  const auto compute = [&]<class Kind>(const Kind& epilogue) {
    if constexpr (std::is_same_v<Kind, FixedPointEpilogue>) {
      multiply_fixed_point(op, input, tile, epilogue);
    } else {
      multiply(op, input, tile, {0, op.input.column_count});
      apply_epilogue(epilogue, tile);
    }
  };
  std::visit(compute, op.epilogue);
}

void Linear::run(const QkNormOp& op) const {
  pool_.for_each_row(op.qkv.row_count, op.qkv.column_count, [&](Index row) {
    normalize_qk_heads(op, row);
    for (Index first = 0; first < op.qkv.column_count; first += kPanelRows) {
      const Range columns{first, std::min(first + kPanelRows, op.qkv.column_count)};
      apply_epilogue(op.epilogue, {{row, row + 1}, columns, op.qkv.slice_rows({row, row + 1}).slice_columns(columns)});
    }
  });
}

Matrix Linear::get_packed_layout(const LinearOp& op) const {
  if (QuantizedWeight::uses_integer_gemm(*op.weight)) {
    require(!std::holds_alternative<FixedPointEpilogue>(op.epilogue),
            "fixed-point sums of a quantized weight require a backend with exact=true");
    const Index word_count = round_up(QuantizedWeight::downcast(*op.weight).get_input_row_bytes(), kCacheLine) / 4;
    return {nullptr, DType::f32, op.input.row_count, word_count, word_count};
  }
  const Index element_bytes = is_dequantized_by_block(*op.weight)
                                  ? get_element_size(DType::f32)
                                  : PackedWeight::downcast(*op.weight).get_panels().element.bytes;
  const bool is_small_batch =
      Range{2, kTileRows + 1}.contains(op.input.row_count) && !is_dequantized_by_block(*op.weight);
  const Index block_columns = (is_small_batch ? kSmallBatchBlockBytes : kBlockBytes) / (kPanelRows * element_bytes);
  const DType type = op.weight->get_format().is_quantized() ? DType::f32 : simd_.operand_type;
  const Index block_count = std::max<Index>(1, ceil_div(op.input.column_count, block_columns));
  return {nullptr, type, block_count * op.input.row_count, block_columns, block_columns};
}

void Linear::pack_row(const LinearOp& op, const float* values, float factor, const Matrix& input, Index row) const {
  if (QuantizedWeight::uses_integer_gemm(*op.weight)) {
    return QuantizedWeight::downcast(*op.weight).quantize_input_row(simd_, values, factor, input.get_row(row));
  }
  for (Index first = 0; row < input.row_count; first += input.column_count, row += op.input.row_count) {
    simd_.convert_from_f32(values + first, std::min(input.column_count, op.input.column_count - first), factor,
                           input.type, input.get_row(row));
  }
}

Matrix Linear::prepare_input(const LinearOp& op) {
  const Matrix layout = get_packed_layout(op);
  const Matrix input = input_.get_matrix(layout.row_count, layout.column_count, layout.type);
  pool_.for_each_row(op.input.row_count, op.input.column_count, [&](Index row) {
    if (op.prologue) simd_.add_norm(*op.prologue, row);
    pack_row(op, op.input.get_row<float>(row), 1, input, row);
  });
  return input;
}

void Linear::accumulate(const LinearOp& op, const Matrix& input, const OutputTile& tile, Range depth,
                        Strided<const float> start, float* output) const {
  const Panels& weight = PackedWeight::downcast(*op.weight).get_panels();
  const auto kernel = simd_.get_gemm_kernel(op.weight->get_format().encoding);
  const Index panel = tile.columns.begin / kPanelRows;
  const Index width = tile.columns.size();
  GemmParams gemm{
      .row_count = tile.rows.size(), .column_count = width, .start = start, .output = {output, tile.y.stride}};
  alignas(kCacheLine) std::array<float, kBlockBytes / sizeof(float)> dequantized;
  Index column = depth.begin;
  do {
    const Index block = column / input.column_count;
    const Index block_offset = column - block * input.column_count;
    gemm.depth = std::min(input.column_count - block_offset, depth.end - column);
    gemm.left = {
        input.get_row(block * op.input.row_count + tile.rows.begin) + block_offset * get_element_size(input.type),
        input.stride};
    if (is_dequantized_by_block(*op.weight)) {
      simd_.dequantize(QuantizedWeight::downcast(*op.weight).get_layout(), panel, {column, column + gemm.depth},
                       dequantized.data());
      gemm.right = {dequantized.data(), kPanelRows};
      gemm.prefetch_address = reinterpret_cast<const std::byte*>(dequantized.data());
    } else {
      gemm.right = {weight.get_address(panel, column), kStripRows};
      gemm.strip_stride = weight.get_strip_stride();
      gemm.prefetch_address =
          weight.get_address(panel, column) + get_prefetch_distance(gemm.row_count <= kTileRows, kBlockBytes);
    }
    kernel(gemm);
    gemm.start = {gemm.output.first, gemm.output.stride};
    column += gemm.depth;
  } while (column < depth.end);
}

void Linear::multiply(const LinearOp& op, const Matrix& input, const OutputTile& tile, Range depth) const {
  alignas(kCacheLine) std::array<float, kPanelRows> bias;
  Strided<const float> start;
  if (op.bias != nullptr) {
    std::fill(std::copy_n(op.bias + tile.columns.begin, tile.columns.size(), bias.begin()), bias.end(), 0);
    start = {bias.data(), 0};
  }
  auto* const y = tile.y.get_row<float>(0);
  const WeightFormat& format = op.weight->get_format();
  const Index panel = tile.columns.begin / kPanelRows;
  if (QuantizedWeight::uses_integer_gemm(*op.weight)) {
    return simd_.multiply_integer(
        {.weight = &QuantizedWeight::downcast(*op.weight).get_layout(),
         .panel = panel,
         .row_count = tile.rows.size(),
         .left = {input.get_row(tile.rows.begin), input.stride * get_element_size(input.type)},
         .start = start.first,
         .output = y});
  }
  if (!format.is_quantized() || is_dequantized_by_block(*op.weight)) {
    return accumulate(op, input, tile, depth, start, y);
  }

  // Each group is summed in one chain and then scaled, so the result does not depend on where K blocks start.
  Index group = std::ranges::upper_bound(format.group_starts, depth.begin) - format.group_starts.begin() - 1;
  for (bool is_last = false; !is_last; ++group) {
    const Range columns = format.get_group_columns(group, op.input.column_count).intersect(depth);
    accumulate(op, input, tile, columns, {}, tile.group_sums);
    const float* const scales = QuantizedWeight::downcast(*op.weight).get_scales(panel, group);
    simd_.add_scaled(start, tile.group_sums, scales, tile.y);
    start = {y, tile.y.stride};
    is_last = columns.end == depth.end;
  }
}

void Linear::multiply_fixed_point(const LinearOp& op, const Matrix& input, const OutputTile& tile,
                                  const FixedPointEpilogue& epilogue) const {
  const Index part_count = ceil_div(tile.rows.size(), kFixedPointTileRows);
  for (Index part = 0; part < part_count; ++part) {
    const Range rows = partition_evenly(tile.rows.size(), part, part_count).shift_by(tile.rows.begin);
    const OutputTile block_tile{rows, tile.columns, tile.y.slice_first_rows(rows.size()), tile.group_sums};
    const Strided<std::int64_t> sums{epilogue.sums.get_row(rows.begin) + tile.columns.begin,
                                     epilogue.sums.get_stride()};
    std::int64_t* const overflow_flags =
        epilogue.sums.get_overflow_flags(rows.begin) + tile.columns.begin / FixedPointSums::kGroupSize;
    for (Index row = 0; row < rows.size(); ++row) {
      std::fill_n(sums.first + row * sums.stride, FixedPointSums::kGroupSize, 0);
      overflow_flags[row * sums.stride] = 0;
    }
    for (Range depth; depth.end < op.input.column_count;) {
      depth = epilogue.blocks.get_block_at(depth.end, op.input.column_count);
      multiply(op, input, block_tile, depth);
      simd_.add_fixed_point(block_tile.y, sums, overflow_flags);
    }
  }
}

void Linear::apply_epilogue(const StoreEpilogue& store, const OutputTile& tile) const {
  for (Index row = 0; row < tile.y.row_count; ++row) {
    simd_.copy(tile.y.get_row<float>(row), tile.y.column_count,
               store.output.get_row<float>(tile.rows.begin + row) + tile.columns.begin);
  }
}

void Linear::apply_epilogue(const ActivationEpilogue& activate, const OutputTile& tile) const {
  const Range columns = activate.gated ? Range{tile.columns.begin / 2, tile.columns.end / 2} : tile.columns;
  const Matrix output = activate.output.slice_rows(tile.rows).slice_columns(columns);
  simd_.activate(tile.y, {activate.function, activate.gated, output, activate.swiglu});
}

void Linear::apply_epilogue(const RopeCacheEpilogue& rotate, const OutputTile& tile) const {
  const Heads& heads = rotate.cache.heads;
  const Range queries = tile.columns.intersect({0, rotate.queries.column_count});
  for (Index row = tile.rows.begin; row < tile.rows.end; ++row) {
    auto* y = tile.y.get_row<float>(row - tile.rows.begin);
    for_each_head(tile.columns, {0, heads.get_key_columns().end}, heads.key_size,
                  [&](Index /*head*/, Range elements, Index offset) {
                    const Range rotated = elements.intersect({0, rotate.cos_sin.column_count});
                    if (!rotated.empty()) {
                      simd_.rotate(y + offset, rotate.cos_sin.get_row<float>(row) + rotated.begin, rotated.size());
                    }
                  });
    if (!queries.empty()) simd_.copy(y, queries.size(), rotate.queries.get_row<float>(row) + queries.begin);

    const Index slot = rotate.slots[row];
    if (slot < 0 || queries == tile.columns) continue;
    for_each_head(tile.columns, heads.get_key_columns(), heads.key_size, [&](Index head, Range elements, Index offset) {
      cache_key(simd_, rotate.cache, slot, head, elements, y + offset);
    });
    for_each_head(tile.columns, heads.get_value_columns(), heads.value_size,
                  [&](Index head, Range elements, Index offset) {
                    cache_value(simd_, rotate.cache, slot, head, elements, y + offset);
                  });
  }
}

}  // namespace rankwise::cpu
