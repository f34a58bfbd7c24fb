#include "loader/quantization/block_tensor.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "core/error.hpp"
#include "loader/checkpoint.hpp"
#include "loader/shards/manifest.hpp"

namespace rankwise {
namespace {

constexpr Index kNibblesPerByte = 2;

/// Returns the indices of the blocks of `block_size` that `range` overlaps.
Range get_overlapping_blocks(Range range, Index block_size) {
  return {range.begin / block_size, (range.end - 1) / block_size + 1};
}

std::byte get_nibble(const std::byte* bytes, Index index) {
  return bytes[index >> 1] >> (index & 1) * 4 & std::byte{15};
}

/// Unpacks the `count` nibbles that start at nibble `first`, in a loop that the compiler vectorizes.
void unpack_consecutive_nibbles(const std::byte* source, Index first, Index count, std::byte* target) {
  target[0] = get_nibble(source, first);
  target[count - 1] = get_nibble(source, first + count - 1);
  const Index skipped_count = first % kNibblesPerByte;
  const std::byte* const pairs = source + ceil_div(first, kNibblesPerByte);
  for (Index i = 0; i < (count - skipped_count) / kNibblesPerByte; ++i) {
    target[skipped_count + 2 * i] = pairs[i] & std::byte{15};
    target[skipped_count + 2 * i + 1] = pairs[i] >> 4;
  }
}

}  // namespace

std::optional<ScaleType> parse_scale_type(std::string_view type_name) {
  if (type_name == "F32") return ScaleType::f32;
  if (type_name == "F16") return ScaleType::f16;
  if (type_name == "BF16") return ScaleType::bf16;
  if (type_name == "F8_E4M3") return ScaleType::fp8_e4m3;
  return type_name == "F8_E8M0" || type_name == "U8" ? std::optional(ScaleType::e8m0) : std::nullopt;
}

BlockTensor::BlockTensor(const Checkpoint& checkpoint, const BlockTensorSpec& spec, const Shape& weight_shape,
                         BlockShape block)
    : store_(&checkpoint.get_store()),
      info_(&checkpoint.get_tensor_info(spec.tensor)),
      spec_(spec),
      matrix_row_count_(weight_shape.end()[-2]),
      block_{std::min(block.row_count, matrix_row_count_), std::min(block.column_count, weight_shape.back())} {
  spec_.tensor = checkpoint.get_stored_name(spec.tensor);
  require(spec.type_name.empty() ? parse_scale_type(info_->type_name).has_value() : info_->type_name == spec.type_name,
          "tensor {} has dtype {}, but quantization_config requires {}", spec_.tensor, info_->type_name,
          spec.type_name.empty() ? "a floating-point dtype" : spec.type_name);
  if (spec.packing != Packing::none) {
    Index& packed_count = spec.packing == Packing::inputs ? element_blocks_.column_count : element_blocks_.row_count;
    packed_count = info_->get_element_size() * 8 / spec.packed_bits;
  }
  stored_row_count_ = ceil_div(matrix_row_count_, block_.row_count * element_blocks_.row_count);
  stored_column_count_ = ceil_div(weight_shape.back(), block_.column_count * element_blocks_.column_count);
  if (spec.transposed) std::swap(stored_row_count_, stored_column_count_);
  validate_shape(weight_shape);
}

void BlockTensor::validate_shape(const Shape& weight_shape) const {
  Shape expected = weight_shape;
  expected.end()[-2] = stored_row_count_;
  expected.back() = stored_column_count_;
  // Trailing extents of 1 may be omitted, and MXFP4 divides the rows of a stack into blocks.
  Shape stored = info_->shape;
  if (info_->is_stack()) stored = {stored[0], stored[1], get_matrix_info(*info_).shape.back()};
  if (stored.size() < 2) stored.resize(expected.size(), 1);
  if (stored != expected) require_shape(spec_.tensor, info_->shape, expected);
}

Range BlockTensor::get_block_columns(Range columns) const {
  return get_overlapping_blocks(columns, block_.column_count);
}

Slice2D BlockTensor::get_stored_slice(const Slice2D& slice) const {
  const Index matrix = slice.rows.begin / matrix_row_count_;
  Slice2D stored{get_overlapping_blocks(slice.rows.shift_by(-matrix * matrix_row_count_),
                                        block_.row_count * element_blocks_.row_count),
                 get_overlapping_blocks(slice.columns, block_.column_count * element_blocks_.column_count)};
  if (spec_.transposed) std::swap(stored.rows, stored.columns);
  return {stored.rows.shift_by(matrix * stored_row_count_), stored.columns};
}

void BlockTensor::read_stored_slice(const Slice2D& stored, ByteRows target) const {
  const Index size = info_->get_element_size();
  store_->read(spec_.tensor, {stored.rows, {stored.columns.begin * size, stored.columns.end * size}}, target);
}

std::vector<std::byte> BlockTensor::read_stored_slice(const Slice2D& stored) const {
  const Index stride = stored.columns.size() * info_->get_element_size();
  std::vector<std::byte> bytes(stored.rows.size() * stride);
  read_stored_slice(stored, {bytes.data(), stride});
  return bytes;
}

BlockTensor::ValueIndices BlockTensor::compute_value_indices(const Slice2D& slice) const {
  const Index element_stride = element_blocks_.row_count * element_blocks_.column_count;
  const Index row_stride = get_stored_slice(slice).columns.size() * element_stride;
  const auto get_index = [&](Index block, Index first_block, Index packed_count, bool is_stored_row) {
    Index field = block % packed_count;
    if (spec_.packing == Packing::interleaved_outputs) field = field / 2 + field % 2 * 4;
    return (block / packed_count - first_block / packed_count) * (is_stored_row ? row_stride : element_stride) + field;
  };
  const auto get_block_row = [&](Index row) { return row % matrix_row_count_ / block_.row_count; };
  ValueIndices indices;
  for (Index row = slice.rows.begin; row < slice.rows.end; ++row) {
    indices.rows.push_back(
        get_index(get_block_row(row), get_block_row(slice.rows.begin), element_blocks_.row_count, !spec_.transposed));
  }
  const Range blocks = get_block_columns(slice.columns);
  for (Index block = blocks.begin; block < blocks.end; ++block) {
    indices.columns.push_back(get_index(block, blocks.begin, element_blocks_.column_count, spec_.transposed));
  }
  return indices;
}

void BlockTensor::read_integers(const Slice2D& slice, ByteRows target) const {
  constexpr std::size_t kTileColumns = 64;  // Their cache lines of a transposed tensor are reused by the next rows.
  const bool is_row_major = !spec_.transposed && block_ == BlockShape{1, 1} && spec_.offset == 0;
  if (is_row_major && spec_.packing == Packing::none) return read_stored_slice(get_stored_slice(slice), target);

  const std::vector<std::byte> stored = read_stored_slice(get_stored_slice(slice));
  const std::byte* const bytes = stored.data();
  const auto [rows, columns] = compute_value_indices(slice);
  const bool has_nibbles = spec_.packing != Packing::none && spec_.packed_bits == 4;
  if (is_row_major && has_nibbles && spec_.packing == Packing::inputs) {
    for (const auto [row, index] : std::views::enumerate(rows)) {
      unpack_consecutive_nibbles(bytes, index + columns.front(), std::ssize(columns),
                                 target.data + row * target.stride);
    }
    return;
  }
  const auto gather = [&, offset = spec_.offset](const auto& get_value, int mask) {
    for (std::size_t first = 0; first < columns.size(); first += kTileColumns) {
      const auto tile = std::span(columns).subspan(first, std::min(kTileColumns, columns.size() - first));
      for (const auto [row, row_index] : std::views::enumerate(rows)) {
        std::ranges::transform(tile, target.data + row * target.stride + first, [=](Index column_index) {
          return static_cast<std::byte>((std::to_integer<int>(get_value(row_index + column_index)) + offset) & mask);
        });
      }
    }
  };
  if (!has_nibbles) return gather([bytes](Index index) { return bytes[index]; }, 255);
  gather([bytes](Index index) { return get_nibble(bytes, index); }, 15);
}

std::vector<float> BlockTensor::read_scales(const Slice2D& slice) const {
  const std::vector<std::byte> stored = read_stored_slice(get_stored_slice(slice));
  std::vector<float> values(stored.size() / info_->get_element_size());
  if (const std::optional<DType> dtype = info_->get_dtype()) {
    convert_elements(stored.data(), *dtype, values.data(), DType::f32, std::ssize(values));
  } else {
    std::ranges::transform(stored, values.begin(), [type = *parse_scale_type(info_->type_name)](std::byte code) {
      return type == ScaleType::fp8_e4m3 && is_fp8_nan(code) ? NAN : decode_byte_scale(type, std::to_underlying(code));
    });
  }
  require(std::ranges::all_of(values, [](float scale) { return std::isfinite(scale); }),
          "tensor {} contains a NaN or an infinite scale; quantize or download the model again", spec_.tensor);

  const auto [rows, columns] = compute_value_indices(slice);
  std::vector<float> scales;
  scales.reserve(rows.size() * columns.size());
  for (const Index row_index : rows) {
    for (const Index column_index : columns) scales.push_back(values[row_index + column_index]);
  }
  return scales;
}

}  // namespace rankwise
