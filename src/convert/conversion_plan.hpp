#pragma once

// Plans a conversion from config.json alone. docs/reference/formats.md defines the format.

#include <filesystem>
#include <optional>
#include <string>

#include "models/model_spec.hpp"

namespace rankwise {

struct ConvertOptions {
  std::optional<int> kv_head_count;
  std::optional<int> latent_dim;
  std::optional<int> truncate_from_position;  ///< Requires `latent_dim`.
  bool use_linear_attention = false;          ///< Excludes `latent_dim`.
  std::optional<int> chunk_size;              ///< Requires `use_linear_attention`.
};

/// `source` and `target` ignore head gates: pruned heads are converted too, and the gates are copied to `config_text`.
struct ConversionPlan {
  ModelSpec source;
  ModelSpec target;
  std::string config_text;          ///< The converted config.json.
  bool is_transformers_compatible;  ///< True if transformers can load the result.
};

/// Throws if `options` do not apply to the model, or if the runtime would reject the converted config.
ConversionPlan plan_conversion(const std::filesystem::path& model_directory, const ConvertOptions& options);

}  // namespace rankwise
