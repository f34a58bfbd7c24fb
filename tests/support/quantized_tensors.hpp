#pragma once

// Writes random tensors in each published quantized format, without the product's loader.

#include <map>
#include <string>
#include <vector>

#include "support/host_matrix.hpp"
#include "support/stored_tensors.hpp"

namespace rankwise::testing {

using StoredTensors = std::map<std::string, StoredTensor>;

enum class Storage : std::uint8_t { fp8, int8, w4a16, nvfp4, mxfp4, awq, gptq };

struct PublishedFormat {
  std::string config;  ///< The JSON of "quantization_config".
  Storage storage;
  Index block_row_count;  ///< 0 is the full extent.
  Index block_column_count;
  std::string scale_suffix = "_scale";
  bool has_zero_points = false;
  bool has_activation_order = false;  ///< Tensors of the same input size have the same order.
  int zero_point_bias = 0;            ///< Subtracted from each stored zero point.
};

/// No block boundary is a multiple of a head or of a 64-wide shard unit, and the edge blocks are partial.
PublishedFormat make_block_fp8();
PublishedFormat make_compressed_tensors(Storage storage, const char* strategy, Index block_row_count,
                                        Index block_column_count, bool has_zero_points = false);
PublishedFormat make_awq(Index group_size);
PublishedFormat make_gptq(Index group_size, bool has_activation_order);
PublishedFormat make_mxfp4();
/// Returns each variant of each format but MXFP4, which holds only stacked experts.
std::vector<PublishedFormat> list_published_formats();

StoredTensor make_f32_tensor(std::vector<Index> shape, const std::vector<float>& values);

/// Replaces the [outputs, inputs] weight `name`, or the stack of them, with random codes and scales in `format`.
/// Returns their products.
std::vector<float> store_random_weight(StoredTensors& tensors, const std::string& name, const std::vector<Index>& shape,
                                       const PublishedFormat& format, Random& random);

}  // namespace rankwise::testing
