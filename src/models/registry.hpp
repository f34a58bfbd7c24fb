#pragma once

#include <filesystem>

#include "loader/config.hpp"
#include "models/model_spec.hpp"

namespace rankwise {

/// Builds the spec from config.json in `model_directory`. It reads no weight file.
ModelSpec read_model_spec(const std::filesystem::path& model_directory);
ModelSpec read_model_spec(const Config& config);

}  // namespace rankwise
