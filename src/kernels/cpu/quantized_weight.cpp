#include "kernels/cpu/quantized_weight.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <ranges>
#include <utility>

namespace rankwise::cpu {
namespace {

constexpr Index kNibblesPerStep = 8;

/// Sets `target[indices[i]] = source[i]` for each index.
template <class T>
void scatter_elements(const T* source, std::span<const std::int32_t> indices, std::vector<T>& target) {
  for (const std::int32_t index : indices) target[index] = *source++;
}

/// Packs each `kNibblesPerStep` codes into one step of `QuantizedPanels`.
void pack_nibbles(std::span<const std::byte> codes, std::byte* target) {
  for (Index step = 0; step < std::ssize(codes) / kNibblesPerStep; ++step) {
    std::array<std::uint32_t, 2> halves{};
    std::memcpy(halves.data(), &codes[step * kNibblesPerStep], sizeof halves);
    const std::uint32_t word = halves[0] | halves[1] << 4;
    std::memcpy(target + step * sizeof word, &word, sizeof word);
  }
}

void write_table(const Panels& panels, const void* source, std::span<const std::int32_t> targets) {
  if (panels.column_count == 0) return;
  const Index stride = panels.column_count * panels.element.bytes;
  panels.write_rows(Strided<const std::byte>{static_cast<const std::byte*>(source), stride}, targets);
}

}  // namespace

QuantizedWeight::QuantizedWeight(Index row_count, Index column_count, const WeightFormat& format, DType dtype,
                                 bool exact, WeightStorage& storage)
    : PackedWeight(row_count, column_count, format), layout_{format.encoding, format.scale_type} {
  const bool uses_integer_gemm = selects_integer_gemm(format.encoding, dtype, exact);
  const Index code_bits = get_code_bits(format.encoding);
  const Index columns_per_step =
      uses_integer_gemm || code_bits == 4 ? get_integer_traits(format.encoding).columns_per_step : 1;
  stored_column_count_ = uses_integer_gemm ? plan_blocks() : round_up(column_count, columns_per_step);
  if (!uses_integer_gemm && code_bits == 4) layout_.column_groups = format.list_column_groups(column_count);
  // One int8 term has about the precision of bf16, and f16 needs two.
  if (code_bits == 4 && dtype == DType::f16) layout_.residual_offset = get_input_row_bytes();

  const Index group_count = format.get_group_count();
  layout_.scales = {nullptr, {get_scale_size(format.scale_type), 1}, row_count, group_count};
  layout_.zero_points = {nullptr, kCodeElement, row_count, format.has_zero_points ? group_count : 0};
  layout_.row_scales = {nullptr, get_panel_element(DType::f32), row_count, format.has_row_scales() ? 1 : 0};
  const std::array tables{&layout_.scales, &layout_.zero_points, &layout_.row_scales};
  Index table_bytes = kPanelRows * sizeof(float);  // A kernel reads `kPanelRows` rows of a short panel too.
  for (const Panels* table : tables) table_bytes += round_up(table->get_byte_count(), kCacheLine);
  std::byte* address =
      allocate_panels({nullptr, {1, columns_per_step * code_bits / 8}, row_count, stored_column_count_ * code_bits / 8},
                      table_bytes, storage);
  for (Panels* table : tables) {
    table->data = std::exchange(address, address + round_up(table->get_byte_count(), kCacheLine));
  }
  layout_.codes = get_panels();
}

Index QuantizedWeight::plan_blocks() {
  const WeightFormat& format = get_format();
  const IntegerTraits traits = get_integer_traits(format.encoding);
  std::vector<std::int32_t> groups = format.list_column_groups(get_column_count());
  std::vector<Index> cursors(format.get_group_count());
  for (const std::int32_t group : groups) ++cursors[group];
  Index column_count = 0;
  for (std::int32_t group = 0; group < std::ssize(cursors); ++group) {
    const Index size = round_up(std::exchange(cursors[group], column_count), traits.columns_per_step);
    for (Index first = 0; first < size; first += traits.max_block_size) {
      layout_.blocks.push_back({static_cast<std::int32_t>(std::min(traits.max_block_size, size - first)), group});
    }
    column_count += size;
  }
  if (column_count > get_column_count() || !format.has_contiguous_groups()) {
    for (std::int32_t& entry : groups) entry = static_cast<std::int32_t>(cursors[entry]++);
    stored_columns_ = std::move(groups);
  }
  return column_count;
}

void QuantizedWeight::store_quantized_rows(const QuantizedRows& source, std::span<const std::int32_t> targets) {
  store_codes(source.codes, targets);
  std::vector<float> scales(std::from_range, source.scales);
  if (layout_.encoding == WeightEncoding::fp8_e4m3) {
    for (float& scale : scales) scale *= kFp8Divisor;
  }
  std::vector<std::byte> encoded_scales(scales.size() * layout_.scales.element.bytes);
  encode_scales(scales, layout_.scale_type, encoded_scales.data());
  write_table(layout_.scales, encoded_scales.data(), targets);
  write_table(layout_.zero_points, source.zero_points.data(), targets);
  write_table(layout_.row_scales, source.row_scales.data(), targets);
}

void QuantizedWeight::store_codes(std::span<const std::byte> codes, std::span<const std::int32_t> targets) const {
  const Index column_count = get_column_count();
  const bool has_nibbles = get_code_bits(layout_.encoding) == 4;
  if (!has_nibbles && stored_columns_.empty()) return write_table(layout_.codes, codes.data(), targets);

  const Index row_bytes = layout_.codes.column_count;
  std::vector<std::byte> stored_row(stored_column_count_);
  std::vector<std::byte> packed_rows(targets.size() * row_bytes);
  for (Index row = 0; row < std::ssize(targets); ++row) {
    if (stored_columns_.empty()) std::copy_n(&codes[row * column_count], column_count, stored_row.begin());
    scatter_elements(&codes[row * column_count], stored_columns_, stored_row);
    if (has_nibbles) {
      pack_nibbles(stored_row, &packed_rows[row * row_bytes]);
    } else {
      std::ranges::copy(stored_row, &packed_rows[row * row_bytes]);
    }
  }
  write_table(layout_.codes, packed_rows.data(), targets);
}

void QuantizedWeight::read_row(Index row, float factor, std::byte* codes, float* values) const {
  layout_.codes.read_row(row, codes);
  const float scale = get_scales(row / kPanelRows, 0)[row % kPanelRows];
  std::transform(codes, codes + get_column_count(), values, [&](std::byte code) {
    return decode_weight(WeightEncoding::int8, std::to_underlying(code)) * scale * factor;
  });
}

Index QuantizedWeight::get_input_row_bytes() const {
  const Index header_bytes = std::ssize(layout_.blocks) * Index{sizeof(InputBlockHeader)};
  return layout_.residual_offset + header_bytes +
         (stored_column_count_ + kMaxLanes) * get_integer_traits(layout_.encoding).input_bytes;
}

void QuantizedWeight::quantize_input_row(const Simd& simd, const float* values, float factor, std::byte* target) const {
  std::vector<float> stored_values(stored_columns_.empty() ? 0 : stored_column_count_);
  scatter_elements(values, stored_columns_, stored_values);
  simd.quantize_row(layout_, stored_columns_.empty() ? values : stored_values.data(), factor, target);
}

}  // namespace rankwise::cpu
