#pragma once

// Describes, as data, how a format stores one quantized [outputs, inputs] weight.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "loader/quantization/quantization_scheme.hpp"

namespace rankwise {

class Checkpoint;

/// The dimension of the weight along which consecutive values share a stored element, lowest bits first.
enum class Packing : std::uint8_t {
  none,
  inputs,
  outputs,
  interleaved_outputs,  ///< The nibbles of a 32-bit element hold outputs 0, 2, 4, 6, 1, 3, 5, 7.
};

/// A stored tensor with one value for each block of the weight.
struct BlockTensorSpec {
  std::string tensor;
  std::string_view type_name;  ///< Its safetensors dtype. If empty, any dtype of scales is accepted.
  Packing packing = Packing::none;
  bool transposed = false;  ///< Stored as [inputs, outputs].
  int offset = 0;           ///< Added to each stored integer, modulo its range.
  int packed_bits = 4;      ///< The width of a packed value: 4 or 8.
};

struct StoredLayout {
  BlockTensorSpec codes;
  BlockTensorSpec scales;
  /// If the scheme has no zero points, these must all be `kSymmetricZeroPoint`.
  std::optional<BlockTensorSpec> zero_points;
  std::optional<std::string> global_scale;   ///< One value, which divides every scale.
  std::optional<std::string> column_groups;  ///< I32 [inputs]. The checkpoint may omit it.
};

/// Returns "a.b" for "a.b.weight".
inline std::string get_module_name(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

/// Returns the layout of one-byte codes, which the FP8 and compressed-tensors formats share.
StoredLayout get_byte_layout(const Checkpoint& checkpoint, const std::string& tensor, const QuantizationScheme& scheme);

}  // namespace rankwise
