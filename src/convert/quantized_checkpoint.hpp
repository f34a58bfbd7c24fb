#pragma once

#include <filesystem>

#include "loader/export.hpp"
#include "models/model_spec.hpp"

namespace rankwise {

/// Writes the weights and config.json of the model in `source_directory` to `directory` as a compressed-tensors
/// checkpoint. It has the codes that loading with `model.quantization`, from `make_online_config`, produces.
void write_quantized_checkpoint(const std::filesystem::path& source_directory, ModelSpec model,
                                const std::filesystem::path& directory, const ProgressCallback& on_progress);

}  // namespace rankwise
