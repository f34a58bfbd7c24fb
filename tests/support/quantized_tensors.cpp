#include "support/quantized_tensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

namespace rankwise::testing {
namespace {

/// [rows][columns]
using Grid = std::vector<std::vector<int>>;

constexpr std::array kSequentialOrder{0, 1, 2, 3, 4, 5, 6, 7};
constexpr std::array kAwqOrder{0, 2, 4, 6, 1, 3, 5, 7};
constexpr float kGlobalScale = 48;

Grid make_random_grid(Random& random, Index row_count, Index column_count, int min, int max) {
  Grid grid(row_count, std::vector<int>(column_count));
  for (std::vector<int>& row : grid) {
    for (int& value : row) value = min + static_cast<int>(sample_uniform_index(random, max - min + 1));
  }
  return grid;
}

Grid transpose_grid(const Grid& grid) {
  Grid transposed(grid.front().size());
  for (const std::vector<int>& row : grid) {
    for (std::size_t column = 0; column < row.size(); ++column) transposed[column].push_back(row[column]);
  }
  return transposed;
}

/// Packs each `count` values of a row, minus `bias`, into one integer. Nibble i holds value `order[i]`.
Grid pack_rows(const Grid& grid, std::size_t count, const std::array<int, 8>& order = kSequentialOrder, int bias = 0) {
  Grid packed;
  for (const std::vector<int>& row : grid) {
    std::vector<int>& words = packed.emplace_back();
    for (std::size_t first = 0; first < row.size(); first += count) {
      std::uint32_t word = 0;
      for (std::size_t i = 0; i < count; ++i) {
        if (first + order.at(i) < row.size()) word |= ((row[first + order.at(i)] - bias) & 15U) << 4 * i;
      }
      words.push_back(static_cast<int>(word));
    }
  }
  return packed;
}

/// Stores the lowest `element_size` bytes of each integer.
StoredTensor make_grid_tensor(const char* type, std::size_t element_size, const Grid& grid) {
  StoredTensor tensor{type, {std::ssize(grid), std::ssize(grid.front())}};
  for (const std::vector<int>& row : grid) {
    for (const int& value : row) tensor.bytes.append(reinterpret_cast<const char*>(&value), element_size);
  }
  return tensor;
}

double decode_float(int code, int exponent_bits, int fraction_bits, int bias) {
  const int fraction = code % (1 << fraction_bits);
  const int exponent = (code >> fraction_bits) % (1 << exponent_bits);
  const double magnitude =
      std::ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0), std::max(exponent, 1) - bias - fraction_bits);
  return code >> (exponent_bits + fraction_bits) != 0 ? -magnitude : magnitude;
}

/// How a format encodes its scales, and the range of codes that gives weights of about 0.1.
struct ScaleEncoding {
  const char* type;
  std::size_t size;
  int exponent_bits, fraction_bits, min_code, max_code;

  double decode(int code) const {
    return decode_float(code, exponent_bits, fraction_bits, (1 << exponent_bits) / 2 - 1);
  }
};

ScaleEncoding get_scale_encoding(Storage storage) {
  switch (storage) {
    case Storage::fp8:
    case Storage::int8: return {"F32", 4, 8, 23, 0x3A000000, 0x3AC00000};
    case Storage::w4a16: return {"BF16", 2, 8, 7, 0x3C00, 0x3CC0};
    case Storage::nvfp4: return {"F8_E4M3", 1, 4, 3, 0x30, 0x40};
    case Storage::mxfp4: return {"U8", 1, 8, 0, 120, 122};
    case Storage::awq:
    case Storage::gptq: return {"F16", 2, 5, 10, 0x2000, 0x2600};
  }
  std::unreachable();
}

/// One matrix, before it is packed.
struct RandomMatrix {
  RandomMatrix(Index row_count, Index column_count, const PublishedFormat& format, Random& random) : format(format) {
    const Index height = format.block_row_count > 0 ? format.block_row_count : row_count;
    const Index width = format.block_column_count > 0 ? format.block_column_count : column_count;
    const ScaleEncoding encoding = get_scale_encoding(format.storage);
    const bool is_byte = format.storage == Storage::fp8 || format.storage == Storage::int8;
    codes = make_random_grid(random, row_count, column_count, 0, is_byte ? 255 : 15);
    const auto make_block_grid = [&](int min, int max) {
      return make_random_grid(random, ceil_div(row_count, height), ceil_div(column_count, width), min, max);
    };
    scales = make_block_grid(encoding.min_code, encoding.max_code);
    zero_points = format.has_zero_points ? make_block_grid(0, 15) : make_block_grid(8, 8);
    for (Index column = 0; column < column_count; ++column) groups.push_back(static_cast<int>(column / width));
    if (format.has_activation_order) std::ranges::shuffle(groups, Random(column_count));
    if (format.storage == Storage::nvfp4)
      global_scale = kGlobalScale + static_cast<float>(sample_uniform_index(random, 16));

    for (Index row = 0; row < row_count; ++row) {
      for (Index column = 0; column < column_count; ++column) {
        int& code = codes[row][column];
        if (format.storage == Storage::fp8 && code % 128 == 127) --code;  // A NaN.
        const double scale = encoding.decode(scales[row / height][groups[column]]) / global_scale;
        values.push_back(static_cast<float>(decode_code(code, zero_points[row / height][groups[column]]) * scale));
      }
    }
  }

  double decode_code(int code, int zero_point) const {
    if (format.storage == Storage::fp8) return decode_float(code, 4, 3, 7);
    if (format.storage == Storage::int8) return static_cast<std::int8_t>(code);
    if (format.storage == Storage::nvfp4 || format.storage == Storage::mxfp4) return decode_float(code, 2, 1, 1);
    return code - zero_point;
  }

  StoredTensors pack(const std::string& name) const {
    const ScaleEncoding encoding = get_scale_encoding(format.storage);
    const std::string module = name.substr(0, name.rfind('.'));
    const auto make_words = [](const Grid& grid) { return make_grid_tensor("I32", 4, grid); };
    StoredTensor column_groups = make_words({groups});
    column_groups.shape = {std::ssize(groups)};
    StoredTensors tensors;
    if (format.storage == Storage::awq || format.storage == Storage::gptq) {
      const bool is_awq = format.storage == Storage::awq;
      tensors[module + ".scales"] = make_grid_tensor(encoding.type, encoding.size, transpose_grid(scales));
      tensors[module + ".qweight"] =
          make_words(is_awq ? pack_rows(transpose_grid(codes), 8, kAwqOrder) : transpose_grid(pack_rows(codes, 8)));
      tensors[module + ".qzeros"] = make_words(
          pack_rows(transpose_grid(zero_points), 8, is_awq ? kAwqOrder : kSequentialOrder, format.zero_point_bias));
      if (!is_awq) tensors[module + ".g_idx"] = column_groups;
      return tensors;
    }
    tensors[name + format.scale_suffix] = make_grid_tensor(encoding.type, encoding.size, scales);
    if (format.storage == Storage::w4a16) {
      tensors[name + "_packed"] = make_words(pack_rows(codes, 8));
      if (format.has_activation_order) tensors[name + "_g_idx"] = column_groups;
      if (format.has_zero_points) {
        tensors[name + "_zero_point"] = make_words(transpose_grid(pack_rows(transpose_grid(zero_points), 8)));
      }
    } else if (format.storage == Storage::nvfp4) {
      tensors[name + "_packed"] = make_grid_tensor("U8", 1, pack_rows(codes, 2));
      tensors[name + "_global_scale"] = make_f32_tensor({1}, {global_scale});
    } else if (format.storage == Storage::mxfp4) {
      StoredTensor& blocks = tensors[name + "_blocks"] = make_grid_tensor("U8", 1, pack_rows(codes, 2));
      blocks.shape = {blocks.shape[0], blocks.shape[1] / 16, 16};
    } else {
      tensors[name] = make_grid_tensor(format.storage == Storage::int8 ? "I8" : "F8_E4M3", 1, codes);
      if (format.block_row_count == 0) tensors[name + format.scale_suffix].shape = {};
    }
    return tensors;
  }

  const PublishedFormat& format;
  Grid codes, scales, zero_points;
  std::vector<int> groups;
  float global_scale = 1;
  std::vector<float> values;
};

}  // namespace

PublishedFormat make_block_fp8() {
  return {R"({"quant_method": "fp8", "weight_block_size": [20, 40]})", Storage::fp8, 20, 40, "_scale_inv"};
}

PublishedFormat make_compressed_tensors(Storage storage, const char* strategy, Index block_row_count,
                                        Index block_column_count, bool has_zero_points) {
  const bool is_packed = storage == Storage::w4a16 || storage == Storage::nvfp4;
  const char* packed_format = storage == Storage::nvfp4 ? "nvfp4-pack-quantized" : "pack-quantized";
  const std::string config = fmt::format(
      R"({{"quant_method": "compressed-tensors", "format": "{0}", "ignore": ["lm_head"],
           "config_groups": {{"group_0": {{"targets": ["Linear"], "weights": {{"num_bits": {1}, "symmetric": {2},
           "type": "{3}", "strategy": "{4}", "group_size": {6}, "block_structure": [{5}, {6}]}}}}}}}})",
      is_packed ? packed_format : "naive-quantized", is_packed ? 4 : 8, !has_zero_points,
      storage == Storage::fp8 || storage == Storage::nvfp4 ? "float" : "int", strategy, block_row_count,
      block_column_count);
  return {config, storage, block_row_count, block_column_count, "_scale", has_zero_points};
}

PublishedFormat make_awq(Index group_size) {
  return {fmt::format(R"({{"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": {}}})", group_size),
          Storage::awq,
          1,
          group_size,
          "",
          true};
}

PublishedFormat make_gptq(Index group_size, bool has_activation_order) {
  return {fmt::format(R"({{"quant_method": "gptq", "bits": 4, "group_size": {}, "desc_act": {}, "sym": false}})",
                      group_size > 0 ? group_size : -1, has_activation_order),
          Storage::gptq,
          1,
          group_size,
          "",
          true,
          has_activation_order,
          1};
}

PublishedFormat make_mxfp4() { return {R"({"quant_method": "mxfp4"})", Storage::mxfp4, 1, 32, "_scales"}; }

std::vector<PublishedFormat> list_published_formats() {
  PublishedFormat reordered_w4a16 = make_compressed_tensors(Storage::w4a16, "group", 1, 16);
  reordered_w4a16.has_activation_order = true;
  return {make_block_fp8(),
          {R"({"quant_method": "fp8"})", Storage::fp8, 0, 0},
          make_compressed_tensors(Storage::fp8, "channel", 1, 0),
          make_compressed_tensors(Storage::fp8, "block", 16, 32),
          make_compressed_tensors(Storage::int8, "tensor", 0, 0),
          make_compressed_tensors(Storage::int8, "group", 1, 24),
          make_compressed_tensors(Storage::w4a16, "group", 1, 32),
          make_compressed_tensors(Storage::w4a16, "channel", 1, 0),
          make_compressed_tensors(Storage::w4a16, "group", 1, 24, true),
          reordered_w4a16,
          make_compressed_tensors(Storage::nvfp4, "tensor_group", 1, 16),
          make_awq(40),
          make_gptq(0, false),
          make_gptq(40, false),
          make_gptq(16, true),
          {R"({"quant_method": "gptq", "checkpoint_format": "gptq_v2", "group_size": 32})", Storage::gptq, 1, 32, "",
           true}};
}

StoredTensor make_f32_tensor(std::vector<Index> shape, const std::vector<float>& values) {
  return {"F32", std::move(shape), {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)}};
}

std::vector<float> store_random_weight(StoredTensors& tensors, const std::string& name, const std::vector<Index>& shape,
                                       const PublishedFormat& format, Random& random) {
  const bool is_stack = shape.size() == 3;
  std::vector<float> values;
  tensors.erase(name);
  for (Index index = 0; index < (is_stack ? shape.front() : 1); ++index) {
    const RandomMatrix matrix(shape.end()[-2], shape.back(), format, random);
    values.append_range(matrix.values);
    for (auto& [part_name, part] : matrix.pack(name)) {
      if (is_stack) part.shape.insert(part.shape.begin(), shape.front());
      if (index > 0) part.bytes.insert(0, tensors.at(part_name).bytes);
      tensors[part_name] = std::move(part);
    }
  }
  return values;
}

}  // namespace rankwise::testing
