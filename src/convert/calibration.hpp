#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "convert/dense_matrix.hpp"
#include "loader/export.hpp"
#include "models/model_spec.hpp"
#include "parallel/world.hpp"

namespace rankwise {

struct Calibration {
  std::vector<DenseMatrix> second_moments;  ///< For each layer, Σ x xᵀ over the inputs of its QKV projection.
  double perplexity = 0;
};

/// Both functions run the model in `directory` over `text` on the CPU. `world` must have a single rank.
Calibration calibrate_model(const World& world, const std::filesystem::path& directory, const ModelSpec& spec,
                            std::span<const Token> text, const ProgressCallbacks& progress);
double measure_perplexity(const World& world, const std::filesystem::path& directory, const ModelSpec& spec,
                          std::span<const Token> text, const ProgressCallbacks& progress);

}  // namespace rankwise
