#pragma once

// The safetensors format: an 8-byte header length, a JSON header, and the contiguous tensor data.

#include <filesystem>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "core/dtype.hpp"
#include "core/files.hpp"
#include "loader/checksum.hpp"
#include "parallel/weight_plan.hpp"

namespace rankwise {

/// A rectangular part of a tensor: a range of rows, and a range of bytes within each row.
struct Region {
  Range rows;
  Range bytes;

  Index size() const { return rows.size() * bytes.size(); }
};

/// A stored tensor's type and shape.
struct TensorInfo {
  /// Throws if `type_name` is not a safetensors dtype, or if the byte count overflows.
  TensorInfo(std::string type_name, Shape shape);
  /// Parses an object with "dtype" and "shape".
  static TensorInfo from_json(const nlohmann::ordered_json& entry);

  /// Returns nothing if the stored type is not a compute type.
  std::optional<DType> get_dtype() const;
  /// For a type of at least 8 bits.
  Index get_element_size() const;
  /// Returns true for a non-empty matrix or vector of a compute type, or of quantized codes or their scales.
  bool is_weight() const;
  /// Likewise for a stack of matrices: a 3D tensor, or a 4D one of bytes whose last two dimensions form a row.
  bool is_stack() const;
  /// A stack's rows are counted across its matrices. Any other tensor that is not a weight is one row of bytes.
  Region get_full_region() const;
  bool operator==(const TensorInfo&) const = default;

  std::string type_name;
  Shape shape;
  Index byte_count = 0;
};

using TensorInfos = std::map<std::string, TensorInfo>;

/// An open file whose header has been validated against the format and the file size.
struct SafetensorsFile {
  explicit SafetensorsFile(const std::filesystem::path& path);

  InputFile file;
  TensorInfos tensors;
  std::map<std::string, Index> offsets;  ///< Relative to the start of the file.
  Checksum header_checksum = 0;          ///< Covers the length prefix and the header.
};

/// The header and the aligned tensor offsets of a file to be written.
struct SafetensorsLayout {
  explicit SafetensorsLayout(const TensorInfos& tensors);

  std::string header;  ///< Includes the length prefix.
  std::map<std::string, Index> offsets;
};

}  // namespace rankwise
