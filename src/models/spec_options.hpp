#pragma once

#include <filesystem>
#include <optional>

#include "models/model_spec.hpp"

namespace rankwise {

/// The settings with which a user changes the model that config.json describes.
struct SpecOptions {
  std::optional<Index> sparse_budget;
  WeightEncoding online_encoding = WeightEncoding::dense;
  bool splits_sequence = false;
  bool has_fp8_cache = false;
};

/// Throws if the model does not support one of `options`.
ModelSpec read_model_spec(const std::filesystem::path& model_directory, const SpecOptions& options);

/// Applies `has_fp8_cache`, and `online_encoding` unless `model` is quantized already.
void apply_quantization_options(const SpecOptions& options, ModelSpec& model);

}  // namespace rankwise
